"""Mail that warns before a key expires or lapses, and before a membership ends."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from urllib.parse import quote

from django.db.models import F, Q
from django.utils import timezone

from accounts import audit, held_roles, mail
from accounts.actor import Actor
from accounts.models import Key, ProviderGroups, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services.base import locked_transaction
from accounts.services.provider_groups import NOTICE
from llmflow.core.links import absolute

WARNING = timedelta(days=7)
# Whoever makes a key for a few hours knows when it ends.
SHORTEST_WARNED_LIFE = timedelta(days=1)
TOPIC = "warning"
# Each new key or new end brings a warning. Whoever has had this many gets the next one a day later.
MAX_WARNINGS_A_DAY = 10
MAX_LAPSES_PER_RUN = 500
MAX_NAMED = 20


def give_notices(actor: Actor) -> None:
    _announce_lapses(actor)
    if mail.is_set_up():
        today = timezone.now().replace(hour=0, minute=0, second=0, microsecond=0)
        # Whole days, so that all that ends on one day is in one mail.
        days = (today, today + WARNING + timedelta(days=1) - timedelta.resolution)
        had = Counter(mail.of_last_day().filter(topic=TOPIC).values_list("user", flat=True))
        messages = _about_keys(days) + _about_memberships(days)
        spared = {user for user, count in had.items() if count >= MAX_WARNINGS_A_DAY}
        mail.queue_all([each for each in messages if getattr(each.to, "pk", 0) not in spared], topic=TOPIC)


def as_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def _about_keys(days: tuple[datetime, datetime]) -> list[mail.Message]:
    """To each key's owner or, if it has none, to its team's admins."""
    ending = Key.objects.filter(expires_at__range=days, created_at__lt=F("expires_at") - SHORTEST_WARNED_LIFE)
    found = list(ending.select_related("team", "owner").order_by("pk"))
    admins = _admins_of({key.team for key in found if not key.owner})
    groups: dict[tuple[User, date], list[Key]] = defaultdict(list)
    for key in found:
        for person in [key.owner] if key.owner else admins[key.team_id]:
            groups[person, _day(key.expires_at)].append(key)
    messages, now = [], timezone.now()
    for (person, day), keys in groups.items():
        if live := [key for key in keys if not key.revoked_at and key.expires_at and key.expires_at > now]:
            lines = [f"{_name(key)}, at {key.expires_at:%H:%M} UTC" for key in live]
            subject = f"{'A key expires' if len(live) == 1 else f'{len(live)} keys expire'} on {day}"
            body = (
                f"{subject}. Programs that use an expired key are refused.\n\n{_listed(lines)}\n\n"
                f"Change the expiry, or make a new key, at {absolute('/console/keys?state=expiring')}\n"
            )
            # Keys that have ended stay in the key, or each one that ended would bring another mail.
            messages.append(mail.Message(person, subject, body, f"keys:{day}:{[key.pk for key in keys]}"))
    return messages


def _about_memberships(days: tuple[datetime, datetime]) -> list[mail.Message]:
    """To each person, and one mail a day to the admins who can extend them."""
    ending = RoleBinding.objects.in_force().filter(ends_at__range=days, team__disabled_at=None)
    groups: dict[tuple[Team, date], list[RoleBinding]] = defaultdict(list)
    messages = []
    for held in ending.select_related("user", "team").order_by("user__name"):
        assert held.team and held.ends_at
        groups[held.team, _day(held.ends_at)].append(held)
        subject = f"Your membership of {held.team} ends on {_day(held.ends_at)}"
        body = (
            f"You are {held.get_role_display().lower()} of the team {held.team} until "
            f"{as_text(held.ends_at)}.\nYour keys in that team stop then, unless another role allows them.\n"
            "To stay longer, ask an admin of the team.\n"
        )
        messages.append(mail.Message(held.user, subject, body, f"membership:{held.pk}:{held.ends_at}"))
    admins = _admins_of({team for team, _ in groups})
    for (team, day), roles in groups.items():
        count = "A membership" if len(roles) == 1 else f"{len(roles)} memberships"
        subject = f"{count} of {team} will end on {day}"
        page = absolute(f"/console/teams/{quote(team.name)}/people")
        # It names nobody, so that erasing a person need not search other people's mail.
        body = f"{subject}, and the keys that need them will stop.\n\nSee who, or extend them, at {page}\n"
        once = f"memberships:{team.pk}:{day}"
        messages += [mail.Message(admin, subject, body, once) for admin in admins[team.pk]]
    return messages


def _announce_lapses(actor: Actor) -> None:
    soon = Key.objects.live().filter(lapses_at__lte=timezone.now() + NOTICE, owner__deactivated_at=None)
    due = ProviderGroups.objects.filter(
        notice_given=False, lapses_at__lte=timezone.now() + NOTICE, user__in=soon.values("owner")
    )
    for groups in due.select_related("user")[:MAX_LAPSES_PER_RUN]:
        keys = list(soon.filter(owner=groups.user).select_related("team__org")[:MAX_NAMED])
        with locked_transaction():
            if due.filter(pk=groups.pk).update(notice_given=True):
                after = {"lapses_at": groups.lapses_at, "mailed": bool(_mail_lapse(groups, keys))}
                teams = {key.team for key in keys}
                events = [
                    audit.Event("user.lapse_announced", groups.user, team, after=after) for team in teams
                ]
                audit.record_all(actor, events)


def _mail_lapse(groups: ProviderGroups, keys: list[Key]) -> int:
    day = _day(groups.lapses_at)
    if groups.source == ProviderGroups.Source.SSO:
        remedy = f"sign in through your institution at {absolute('/console/sign-in')}"
    else:
        remedy = "call the gateway with an access token"
    body = (
        "Your keys depend on your groups at your institution, which the gateway has not seen lately.\n"
        f"They will be suspended at the start of {day} (UTC). Among them are:\n\n"
        f"{_listed([_name(key) for key in keys])}\n\nTo keep them, or to resume them afterwards, {remedy}\n"
    )
    return mail.queue([groups.user], f"Your keys lapse on {day}", body, once=f"lapse:{groups.pk}:{day}")


def _admins_of(teams: set[Team]) -> dict[int | None, list[User]]:
    stored = RoleBinding.objects.filter(team__in=teams, role=Role.TEAM_ADMIN).values("user")
    people = User.objects.filter(Q(pk__in=stored) | Q(pk__in=held_roles.in_groups_of_admins())).in_bulk()
    by_name = {team.name: team.pk for team in teams}
    admins: dict[int | None, list[User]] = defaultdict(list)
    for user, held in held_roles.roles_held(list(people)).items():
        led = {
            role.scoped.team for role in held if role.scoped.role == Role.TEAM_ADMIN and not role.has_lapsed
        }
        for name in led & by_name.keys():
            admins[by_name[name]].append(people[user])
    return admins


def _day(moment: datetime | None) -> date:
    assert moment
    return moment.date()


def _name(key: Key) -> str:
    name = " ".join(key.name.split())
    return f"{name} ({key.id}) in {key.team}" if name else f"{key.id} in {key.team}"


def _listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MAX_NAMED} more"] * (len(lines) > MAX_NAMED)
    return "\n".join(f"  {line}" for line in [*lines[:MAX_NAMED], *more])
