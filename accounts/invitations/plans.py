"""Works out what a list of people will do, so that a preview and the change itself cannot differ."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from django.db import models

from accounts import credentials, held_roles, mail, rights
from accounts.actor import Actor
from accounts.invitations.lists import Entry
from accounts.models import Address, Invitation, Offboarding, Organisation, RoleBinding, Team, User
from accounts.models.user_names import is_user_name
from accounts.services import addresses, roles
from llmflow.core.spelling import are_alike, fold, lower_case

# What the outbox counts invitations under, followed by the team's number.
TOPIC = "invitation:"
MAX_MAILS_A_DAY_TO_AN_ADDRESS = 10
TOO_MANY_MAILS = "This mailbox has had too many invitations in a day. Try tomorrow."


class Outcome(models.TextChoices):
    INVITE = "invited", "Invited"
    RENEW = "renewed", "Given a new link"
    ADD = "added", "Added"
    CREATE = "created", "Given an account"
    MOVE_END = "end_changed", "Given the new end"
    PRESENT = "already_there", "Already there"
    WAITING = "already_invited", "Already invited"
    LEFT_OUT = "left_out", "Left out"


UNCHANGED = (Outcome.PRESENT, Outcome.WAITING, Outcome.LEFT_OUT)


@dataclass(frozen=True)
class Terms:
    scope: Organisation | Team
    role: str
    ends_at: datetime | None = None
    # Whether those who have a link get a new one, and whether a name that nobody has gets an account.
    renew: bool = False
    create: bool = False


class Step(NamedTuple):
    entry: Entry
    outcome: Outcome
    user: User | None = None
    reason: str = ""

    @property
    def address(self) -> str:
        return lower_case(self.entry.name)


def plan(actor: Actor, entries: Sequence[Entry], terms: Terms) -> list[Step]:
    roles.check_terms(actor, terms.role, terms.scope, terms.ends_at)
    if terms.create:
        rights.require(rights.may_create_users(actor), "create users")
    planner = _Planner(actor, [entry.name for entry in entries if entry.name], terms)
    return [planner.step_for(entry) for entry in entries]


def digest_of(steps: Sequence[Step], terms: Terms) -> str:
    """Stands for a preview, so that confirming it does nothing else."""
    done = [(step.entry.name, step.outcome.value, step.user and step.user.pk) for step in steps]
    return credentials.digest(repr((done, terms.role, terms.ends_at, mail.is_set_up())))[:32]


def mailbox(address: str) -> str:
    """Most mail servers deliver `ada+anything@` to `ada@`."""
    return re.sub(r"\+[^@]*@", "@", address)


def mailed_today() -> Counter[str]:
    """How many invitations each `mailbox` has had."""
    recent = mail.of_last_day().filter(topic__startswith=TOPIC)
    return Counter(map(mailbox, recent.values_list("address", flat=True)))


class _Planner:
    """Reads all that it needs in a few queries."""

    def __init__(self, actor: Actor, names: list[str], terms: Terms) -> None:
        self._actor, self._terms, scope = actor, terms, terms.scope
        self._team = scope if isinstance(scope, Team) else None
        self._org = scope.org if isinstance(scope, Team) else scope
        lowered = [lower_case(name) for name in names]
        self._holders = Address.objects.valid_in(self._org).holders(lowered)
        self._named = {fold(user.name): user for user in User.objects.named_any(names)}
        held = RoleBinding.objects.in_force().filter(role=terms.role, **roles.columns_of(scope))
        # In this order, so that a role from SCIM does not hide the one whose end can be set.
        self._held = {binding.user_id: binding for binding in held.order_by("-source")}
        invited = Invitation.objects.live().filter(team=self._team, address__in=lowered)
        self._invited = {each.address: each for each in invited.select_related("team__org", "invited_by")}
        self._standing = {each.pk for each in addresses.standing(self._invited.values())}
        self._mailed = mailed_today()
        left = Offboarding.objects.in_force().filter(org=self._org)
        self._offboarded = set(left.values_list("user", flat=True))
        self._strangers = self._strangers_among({*self._holders.values(), *self._named.values()})
        self._seen: dict[object, Entry] = {}

    def _strangers_among(self, found: set[User]) -> set[User]:
        """Those who belong elsewhere or have left. Someone who has no role anywhere is waiting for one."""
        ids = [user.pk for user in found]
        visible = set(User.objects.visible_to(self._actor).filter(pk__in=ids).values_list("pk", flat=True))
        held, teams = held_roles.roles_held(ids), set(self._org.teams.values_list("name", flat=True))

        def is_stranger(user: User) -> bool:
            if user.pk in visible or user.pk in self._offboarded or user.home_org_id == self._org.pk:
                return False
            if any(role.org == self._org.name or role.team in teams for role, _ in held[user.pk]):
                return False
            return bool(held[user.pk] or user.home_org_id or user.disabled)

        return set(filter(is_stranger, found))

    def step_for(self, entry: Entry) -> Step:
        if not (name := entry.name):
            return _left_out(entry, "No address was found in it. If it is a login, write it in lower case.")
        if "\N{REPLACEMENT CHARACTER}" in name:
            return _left_out(entry, "A letter of it was lost. Save the file as CSV UTF-8.")
        holder, namesake = self._holders.get(lower_case(name)), self._named.get(fold(name))
        is_address = mail.is_address(name)
        if self._team and is_address and (holder or namesake) in self._strangers:
            # As if the address were unknown, so that a list cannot find out who is at another institution.
            return self._for_address(entry, None)
        if holder:
            return self._for_person(entry, holder)
        is_meant = namesake and are_alike(namesake.name, name)
        # Another organisation's provider has no say in whose an address is here.
        is_foreign = namesake and is_address and namesake.home_org_id not in (None, self._org.pk)
        if (
            namesake
            and is_meant
            and (self._bar_on(namesake) or not (namesake.name_is_unproven or is_foreign))
        ):
            return self._for_person(entry, namesake)
        if self._team and is_address:
            return self._for_address(entry, namesake if is_meant else None)
        if namesake and not is_meant:
            return _left_out(entry, f"It is spelt {namesake} here. If that is who you mean, use that.")
        if namesake:
            return _left_out(entry, "Someone has this name, but it is not proven here to be their address.")
        return self._for_unknown(entry, is_address)

    def _bar_on(self, user: User) -> str:
        if user.pk in self._offboarded:
            return f"They were offboarded from {self._org}. Its admins can readmit them."
        return "Their account is out of service." if user.disabled else ""

    def _for_person(self, entry: Entry, user: User) -> Step:
        if reason := self._bar_on(user) or roles.provider_problem(user, self._terms.scope):
            return _left_out(entry, reason)
        if (first := self._seen.setdefault(user, entry)) != entry:
            return _left_out(entry, f"This is the same person as {first.name}.")
        if not (held := self._held.get(user.pk)):
            return Step(entry, Outcome.ADD, user)
        ends_at = self._terms.ends_at
        if ends_at and held.source != roles.MANUAL:
            return Step(entry, Outcome.PRESENT, user, "SCIM gives them the role, so it gets no end date.")
        return Step(entry, Outcome.MOVE_END if ends_at and ends_at != held.ends_at else Outcome.PRESENT, user)

    def _for_address(self, entry: Entry, namesake: User | None) -> Step:
        terms, address = self._terms, lower_case(entry.name)
        # Whoever came by a link that was handed over has the role, and only an unproven name.
        has_come = namesake and namesake.pk in self._held
        if namesake and has_come and not (terms.renew and namesake.is_unproven_guest):
            return self._for_person(entry, namesake)
        if (earlier := self._invited.get(address)) and earlier.pk in self._standing:
            if not rights.may_grant(self._actor, earlier.role, terms.scope):
                return _left_out(entry, f"They are invited as {earlier.get_role_display().lower()}.")
            if not terms.renew and earlier.role == terms.role and terms.ends_at in (None, earlier.ends_at):
                return Step(entry, Outcome.WAITING)
        self._mailed[mailbox(address)] += 1
        if mail.is_set_up() and self._mailed[mailbox(address)] > MAX_MAILS_A_DAY_TO_AN_ADDRESS:
            return _left_out(entry, TOO_MANY_MAILS)
        if earlier:
            return Step(entry, Outcome.RENEW, reason="Their earlier link stops working.")
        return Step(entry, Outcome.RENEW if has_come else Outcome.INVITE)

    def _for_unknown(self, entry: Entry, is_address: bool) -> Step:
        name = entry.name
        if "@" in name and not is_address:
            return _left_out(entry, "It is not a valid address.")
        if " " in fold(name) or not is_user_name(name):
            return _left_out(entry, "It is neither an address nor a login.")
        if not self._terms.create:
            advice = "Use their address to invite them." if self._team else "Invite them to a team first."
            return _left_out(entry, f"Nobody has this {'address' if is_address else 'login'}. {advice}")
        if (first := self._seen.setdefault(fold(name), entry)) != entry:
            return _left_out(entry, f"It counts as one name with {first.name} here.")
        return Step(entry, Outcome.CREATE)


def _left_out(entry: Entry, reason: str) -> Step:
    return Step(entry, Outcome.LEFT_OUT, reason=reason)
