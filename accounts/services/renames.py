"""Renames an organisation, a team, a model or a pool. The caller holds the lock, and tells the caches."""

from typing import Any

from accounts import audit, rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Team
from accounts.models.names import Rename


def rename(actor: Actor, kind: str, old: str, new: str) -> None:
    """An account that has the new name already must hold nothing but teams. It gives way to the old one."""
    rights.require(rights.may_manage_orgs(actor), "rename what the configuration declares")
    account = _rename_account(kind, old, new) if kind in ("org", "team") else None
    if kind == "model":
        _rename_in_lists(Team, old, new)
        _rename_in_lists(Key, old, new)
    Rename.objects.filter(kind=kind, current=old).update(current=new)
    Rename.objects.get_or_create(kind=kind, former=old, defaults={"current": new})
    before, after = {"name": old}, {"name": new}
    audit.record(actor, f"{kind}.renamed", new, within=account or audit.ALL_ORGS, before=before, after=after)


def release_model_name(actor: Actor, name: str) -> None:
    """Lets a former name stand for a model of its own again, with the usage that was recorded under it."""
    rights.require(rights.may_manage_orgs(actor), "rename what the configuration declares")
    Rename.objects.filter(kind="model", former=name).delete()


def _rename_account(kind: str, old: str, new: str) -> Organisation | Team:
    table = Organisation if kind == "org" else Team
    account = table.objects.get(name=old)
    if isinstance(account, Organisation):
        Team.objects.filter(org__name=new).update(org=account)
    table.objects.filter(name=new).delete()
    account.name = new
    account.save(update_fields=["name"])
    return account


def _rename_in_lists(table: Any, old: str, new: str) -> None:
    renamed = []
    for holder in table.objects.exclude(allowed_models=[]).only("allowed_models", "bounds"):
        lists = [holder.allowed_models, *holder.bounds.get("models", {}).values()]
        if with_old := [names for names in lists if old in names]:
            for names in with_old:
                names[:] = sorted({*names, new} - {old})
            renamed.append(holder)
    table.objects.bulk_update(renamed, ["allowed_models", "bounds"], batch_size=200)
