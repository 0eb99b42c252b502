"""Gathers all that a person is known by, now or earlier: names, addresses, subjects and IDs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import Q

from accounts import held_roles
from accounts.identity.models import Identity
from accounts.models import Address, AuditEntry, Invitation, Names, Team, User
from accounts.scim.models import Resource, ResourceKind
from budgets.models import Adjustment
from llmflow.core.spelling import fold, lower_case

# A shorter subject or ID, such as "7", could stand in any text by chance.
MIN_DISTINCTIVE_LENGTH = 8


class HeldName(NamedTuple):
    """A name, and the audit entries between which it can mean nobody else. Neither end is included."""

    name: str
    after: float
    before: float


@dataclass
class Traces:
    user: User
    names: list[HeldName]
    addresses: set[str] = field(default_factory=set)
    # Each is an issuer and a subject.
    identities: set[tuple[str, str]] = field(default_factory=set)
    # What SCIM calls them: their login, their full name, and their IDs.
    aliases: set[str] = field(default_factory=set)
    # The IDs of their keys, admin tokens, invitations and adjustments.
    belongings: set[str] = field(default_factory=set)
    # Where they have had a role or a key, or have done something, by each name that the organisation has had.
    orgs: set[str] = field(default_factory=set)
    # Those of their `words`, folded, that someone else is known by too.
    shared: set[str] = field(default_factory=set)

    @property
    def words(self) -> set[str]:
        subjects = {subject for _, subject in self.identities if len(subject) >= MIN_DISTINCTIVE_LENGTH}
        return {held.name for held in self.names} | self.addresses | self.aliases | subjects

    @property
    def own_addresses(self) -> set[str]:
        return {address for address in self.addresses if fold(address) not in self.shared}

    @property
    def own_words(self) -> set[str]:
        """Both as they are spelt and folded."""
        return {form for word in self.words if fold(word) not in self.shared for form in (word, fold(word))}

    def at_provider(self) -> Q:
        """For a table that has an `issuer` and a `subject`."""
        pairs = [Q(issuer=issuer, subject=subject) for issuer, subject in self.identities]
        return Q(Q(pk__in=[]), *pairs, _connector=Q.OR)

    def invitations(self) -> Q:
        """Those that the person could accept. An organisation's provider vouches only within it."""
        proven = [
            Q(address=address, team__org=org) if org else Q(address=address)
            for address, org in self.user.addresses.values_list("address", "org")
        ]
        return Q(Q(pk__in=[]), *proven, _connector=Q.OR)

    def own_adjustments(self) -> Q:
        """Those for the person or a key of theirs, and not their part of one for a whole team."""
        return Q(user_id=self.user.pk) & (Q(scope__startswith="user:") | Q(scope__startswith="key:"))

    def entries_about(self) -> Q:
        """The audit entries whose target is the person or one of their belongings."""
        about = Q(target__in=self.belongings) & ~Q(action__startswith="user.")
        for name, after, before in self.names:
            held = Q(number__gt=after) & (Q(number__lt=before) if before < math.inf else Q())
            about |= Q(held, target=name, action__startswith="user.")
        return about


def traces_of(user: User) -> Traces:
    traces = Traces(user, list(_names_held(user)))
    traces.addresses.update(user.addresses.values_list("address", flat=True))
    for identity in user.identities.all():
        traces.identities.add((identity.issuer, identity.subject))
        traces.addresses.update(filter(None, [identity.address]))
    for resource in Resource.objects.filter(person=user):
        _add_scim_user(traces, resource)
    for name, _, _ in traces.names:
        login, at, rest = name.rpartition("@")
        if user.home_org and rest == user.home_org.name:
            traces.aliases.update(filter(None, [login]))
        elif at:
            traces.addresses.add(lower_case(name))
    _add_from_audit_log(traces)
    traces.belongings.update(user.keys.values_list("pk", flat=True), user.tokens.values_list("pk", flat=True))
    traces.shared = _held_by_others(user, traces.words)
    if user.name_is_unproven:
        # Mail and invitations to that address are for its real owner.
        traces.addresses.discard(lower_case(user.name))
    invited = Invitation.objects.filter(traces.invitations())
    traces.belongings.update(invited.values_list("pk", flat=True))
    adjusted = Adjustment.objects.filter(traces.own_adjustments()).exclude(correction="")
    traces.belongings.update(adjusted.values_list("correction", flat=True))
    traces.orgs = Names.load().every("org", *_orgs_of(traces))
    return traces


def _orgs_of(traces: Traces) -> set[str]:
    user = traces.user
    held = [role.scoped for role in held_roles.roles_held([user.pk])[user.pk]]
    teams = Team.objects.filter(Q(name__in=[role.team for role in held]) | Q(pk__in=user.keys.values("team")))
    entries = AuditEntry.objects.filter(traces.entries_about() | Q(actor_id=user.pk)).order_by()
    return {
        str(user.home_org or ""),
        *(role.org for role in held),
        *teams.values_list("org__name", flat=True),
        *entries.values_list("org", flat=True).distinct(),
    } - {""}


def _names_held(user: User) -> Iterator[HeldName]:
    """Follows the renames backwards. Someone else may have had each name before or since."""
    renames = AuditEntry.objects.filter(action="user.renamed").order_by("-number")
    moves = [(entry, fold(entry.before["name"]), fold(entry.target)) for entry in renames if entry.before]
    name, until = user.name, math.inf
    while True:
        earlier = [(entry, old, new) for entry, old, new in moves if entry.number < until]
        taken = next(
            (entry for entry, _, new in earlier if new == fold(name) and entry.at >= user.created_at), None
        )
        freed = (entry.number for entry, old, new in earlier if old == fold(name) != new)
        yield HeldName(name, next(freed, 0), _next_taken(name, until))
        if not taken:
            return
        name, until = taken.before["name"], taken.number


def _next_taken(name: str, given_up: float) -> float:
    if given_up == math.inf:
        return math.inf
    later = AuditEntry.objects.filter(action__in=["user.created", "user.renamed"], number__gt=given_up)
    targets = later.order_by("number").values_list("number", "target")
    return next((number for number, target in targets if fold(target) == fold(name)), math.inf)


def _add_scim_user(traces: Traces, resource: Resource) -> None:
    document = resource.document
    name: dict[str, Any] = document.get("name") or {}
    given, family = name.get("givenName"), name.get("familyName")
    full_names = [document.get("displayName"), name.get("formatted")]
    full_names += [f"{given} {family}", f"{family}, {given}"] if given and family else []
    ids = [
        resource.scim_id,
        document.get("externalId"),
        *resource.terms.filter(path__endswith=":employeenumber").values_list("text", flat=True),
    ]
    traces.aliases.update(
        filter(None, [document.get("userName"), resource.adopted_as]),
        # One word alone is a first name, which many share.
        (text for text in full_names if text and " " in text.strip()),
        (text for text in ids if text and len(text) >= MIN_DISTINCTIVE_LENGTH),
    )
    emails = (entry.get("value") or "" for entry in document.get("emails") or ())
    traces.addresses.update(lower_case(address) for address in emails if "@" in address)


def _add_from_audit_log(traces: Traces) -> None:
    """What they have had, and no table holds any more."""
    telling = ["user.linked", "user.provisioned", "user.role_granted"]
    entries = AuditEntry.objects.filter(traces.entries_about(), action__in=telling)
    for after in filter(None, entries.values_list("after", flat=True)):
        if "subject" in after:
            pair = {"issuer": after["issuer"], "subject": after["subject"]}
            if not Identity.objects.filter(**pair).exclude(user=traces.user).exists():
                traces.identities.add((after["issuer"], after["subject"]))
        traces.aliases.update(filter(None, [after.get("scim_id")]))
        traces.belongings.update(filter(None, [after.get("invitation")]))
    accepted = AuditEntry.objects.filter(action="invitation.created", target__in=traces.belongings)
    traces.addresses.update(after["address"] for after in accepted.values_list("after", flat=True) if after)


def _held_by_others(user: User, words: set[str]) -> set[str]:
    folded, lower = {fold(word) for word in words}, {lower_case(word) for word in words}
    scim_users = Resource.objects.filter(kind=ResourceKind.USER).exclude(person=user)
    found = [
        User.objects.named_any(words).exclude(pk=user.pk).values_list("name", flat=True),
        Address.objects.filter(address__in=lower).exclude(user=user).values_list("address", flat=True),
        Identity.objects.filter(subject__in=words).exclude(user=user).values_list("subject", flat=True),
        scim_users.filter(folded_name__in=folded).values_list("folded_name", flat=True),
    ]
    return {fold(word) for each in found for word in each}
