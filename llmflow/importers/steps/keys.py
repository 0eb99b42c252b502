"""Keys. A term that the source has not changed since the last import stays as it is here."""

from typing import Any

from accounts.models import Key, Team
from accounts.models.imports import IMPORTED_KEY_ID_PREFIX
from accounts.models.keys import Authority, TeamAccess
from accounts.services import imported_keys, suspension
from llmflow.importers.sources import ImportFailed
from llmflow.importers.steps.work import Work, in_groups
from llmflow.importers.wanted import Models, WantedKey, in_all

NO_MODEL = "None of its models is available here"


def import_keys(work: Work) -> None:
    members = {(role.person, role.team) for role in work.wanted.roles}
    for digests in in_groups(work.track(work.wanted.keys, "Keys")):
        ids = {digest: _id_of(work, digest) for digest in digests}
        keys = Key.objects.select_related("team__org").in_bulk(ids.values())
        if other := Key.objects.filter(secret_hash__in=digests).exclude(pk__in=keys).first():
            raise ImportFailed(f"{other} was imported under another secret key, so all would be doubled")
        new = []
        for digest in digests:
            wanted, item = work.wanted.keys[digest], work.memory.recall("key", digest)
            terms = _terms(work, wanted)
            if not (key := keys.get(ids[digest])):
                if not (key := _draft(work, digest, wanted)):
                    work.report.note("Keys of what is out of service here, which are left out", wanted.title)
                    continue
                if (wanted.owner, wanted.team) in members:
                    # So it is suspended if an admin has taken that role away here.
                    key.required_access = TeamAccess.MAKE_KEYS
                new.append(key)
            elif key.revoked_at:
                continue
            else:
                _tighten(work, key, wanted, terms, item.state if item else {})
            work.memory.keep("key", digest, {"id": key.id, **terms})
            work.keys[digest] = key
        imported_keys.adopt_keys(work.actor, new)
    _suspend_those_gone(work)


def _id_of(work: Work, digest: str) -> str:
    """By its ID a key is known after a rotation too, so the next import cannot bring its old secret back.

    Many can see an ID, and a secret may be weak, so a plain hash would let them test guesses.
    """
    return IMPORTED_KEY_ID_PREFIX + work.memory.fingerprint(digest)[:16]


def _terms(work: Work, wanted: WantedKey) -> dict[str, Any]:
    return {
        "place": work.memory.fingerprint((wanted.team, wanted.project, wanted.owner))[:16],
        "models": None if wanted.models is None else sorted(wanted.models),
        "limits": dict(wanted.limits),
        "expires_at": wanted.expires_at and wanted.expires_at.isoformat(),
        "stop": wanted.stop,
    }


def _draft(work: Work, digest: str, wanted: WantedKey) -> Key | None:
    team = work.teams.get(wanted.team)
    project, owner = work.projects.get(wanted.project), work.people.get(wanted.owner)
    if not team or (wanted.project and not project) or (wanted.owner and not owner):
        return None
    if owner and (owner.pk, team.org_id) in work.offboarded:
        return None
    key = Key(
        id=_id_of(work, digest), secret_hash=digest, name=wanted.name, team=team, project=project, owner=owner
    )
    key.expires_at = wanted.expires_at
    for name, limit in wanted.limits.items():
        setattr(key, name, limit)
    models = in_all(wanted.models, _list_of(team))
    if models and (wanted.has_own_list or models != _list_of(team)):
        key.allowed_models = sorted(models)
    work.report.change("New keys", wanted.title)
    if reason := wanted.stop or (NO_MODEL if models == frozenset() else ""):
        key.suspension_note = reason
        work.report.change(f"Suspended keys. {reason}", wanted.title)
    return key


def _tighten(work: Work, key: Key, wanted: WantedKey, terms: dict[str, Any], last: dict[str, Any]) -> None:
    changed = {name for name in terms if terms[name] != last.get(name)}
    limits = {name: new for name, new in wanted.limits.items() if new != last.get("limits", {}).get(name)}
    present = in_all(_list_of(key), _list_of(key.team))
    models = in_all(present, wanted.models) if "models" in changed else present
    tightened = imported_keys.tighten_key(
        work.actor,
        key,
        limits=limits,
        expires_at=wanted.expires_at if "expires_at" in changed else None,
        models=sorted(models) if models and models != present else [],
    )
    if tightened:
        work.report.change("Tightened keys", f"{wanted.title}: {', '.join(tightened)}")
    if wanted.stop and "stop" in changed:
        _suspend(work, key, wanted.title, wanted.stop)
    elif last and "place" in changed:
        _suspend(work, key, wanted.title, f"Its team, project or owner changed in {work.wanted.program}")
    elif models == frozenset() and "models" in changed:
        _suspend(work, key, wanted.title, NO_MODEL)
    if last and _is_looser(terms, last):
        work.report.note("Keys that the source now allows more, which only an admin can give", wanted.title)


def _is_looser(terms: dict[str, Any], last: dict[str, Any]) -> bool:
    limits, models, expiry = terms["limits"], terms["models"], terms["expires_at"]
    return bool(
        (last["stop"] and not terms["stop"])
        or any(name not in limits or limits[name] > limit for name, limit in last["limits"].items())
        or (last["models"] is not None and (models is None or set(models) - set(last["models"])))
        or (last["expires_at"] and (not expiry or expiry > last["expires_at"]))
    )


def _suspend_those_gone(work: Work) -> None:
    reason = f"It is no longer in {work.wanted.program}"
    for item in work.memory.gone("key"):
        if item.state["stop"] != reason:
            if key := Key.objects.live().filter(pk=item.state["id"]).first():
                _suspend(work, key, f"{key} in {key.team}", reason)
            item.state["stop"] = reason
            item.save(update_fields=["state"])


def _suspend(work: Work, key: Key, title: str, reason: str) -> None:
    if key.suspended_by != Authority.GATEWAY:
        suspension.suspend_key(work.actor, key, reason)
        work.report.change(f"Suspended keys. {reason}", title)


def _list_of(holder: Key | Team) -> Models:
    return frozenset(holder.allowed_models) or None
