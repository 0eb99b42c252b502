"""Groups and their members. A change reads only the members that it names, unless it replaces them all."""

from collections.abc import Sequence
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from accounts import audit
from accounts.actor import Actor
from accounts.scim import reconcile
from accounts.scim.models import Membership, Resource, ResourceKind, chunks
from accounts.scim.schemas import Document
from accounts.scim.services.base import changed_attributes, delete_resource, save_resource

MAX_AUDITED_NAMES = 100


class MemberChange(NamedTuple):
    op: str
    ids: Sequence[str] = ()
    # For a removal by filter, instead of `ids`: a condition on `Membership`.
    matching: Q | None = None


class Member(NamedTuple):
    pk: int
    scim_id: str
    kind: str
    folded_name: str


def save_group(actor: Actor, group: Resource, document: Document, changes: Sequence[MemberChange]) -> None:
    if group.pk is None:
        save_resource(group, ResourceKind.GROUP, document, "displayName")
        audit.record(actor, "group.created", group, within=group.org, after={"scim_id": group.scim_id})
    elif changed := changed_attributes(group.document, document):
        before = {"name": str(group)}
        save_resource(group, ResourceKind.GROUP, document, "displayName")
        audit.record(
            actor,
            "group.changed",
            group,
            within=group.org,
            before=before,
            after={"name": group, "attributes": changed},
        )
        if "displayName" in changed:
            _mark_all_members(group)
    if all(change.op == "add" for change in changes):
        _check_known(group, [scim_id for change in changes for scim_id in change.ids])
    for change in changes:
        _apply(actor, group, change)
    group.refresh_from_db(fields=["version", "modified_at"])


def delete_group(actor: Actor, group: Resource) -> None:
    _mark_all_members(group)
    audit.record(actor, "group.deleted", group, within=group.org, before={"scim_id": group.scim_id})
    delete_resource(group)


def _apply(actor: Actor, group: Resource, change: MemberChange) -> None:
    if change.matching is not None:
        _remove(actor, group, _members(group.members.filter(change.matching)))
    elif change.op == "add":
        _add(actor, group, change.ids)
    elif change.op == "remove":
        _remove(actor, group, _already_in(group, _members_by_id(group, change.ids)))
    else:
        present = {member.scim_id: member for member in _members(group.members.all())}
        _add(actor, group, [scim_id for scim_id in change.ids if scim_id not in present])
        _remove(actor, group, [present[scim_id] for scim_id in sorted(present.keys() - set(change.ids))])


def _check_known(group: Resource, ids: Sequence[str]) -> None:
    """Only for a write that takes nobody out. A provider may go on listing someone whom it has deleted."""
    if unknown := set(ids) - {member.scim_id for member in _members_by_id(group, ids)}:
        raise ValidationError({"members": f"No user or group has the id {min(unknown)}."})


def _add(actor: Actor, group: Resource, ids: Sequence[str]) -> None:
    named = _members_by_id(group, ids)
    present = set(_already_in(group, named))
    joining = [member for member in named if member not in present]
    for chunk in chunks(joining):
        Membership.objects.bulk_create(
            Membership(group=group, member_id=member.pk, is_nested=member.kind == ResourceKind.GROUP)
            for member in chunk
        )
    _record_member_change(actor, "group.members_added", group, joining)


def _remove(actor: Actor, group: Resource, leaving: list[Member]) -> None:
    for chunk in chunks(member.pk for member in leaving):
        group.members.filter(member__in=chunk).delete()
    _record_member_change(actor, "group.members_removed", group, leaving)


def _record_member_change(actor: Actor, action: str, group: Resource, members: list[Member]) -> None:
    if not members:
        return
    Resource.objects.filter(pk=group.pk).touch()
    for chunk in chunks(member.pk for member in members if member.kind == ResourceKind.USER):
        # A user's representation lists its groups, so the user gets a new version too.
        Resource.objects.filter(pk__in=chunk).touch()
        reconcile.mark(Resource.objects.filter(pk__in=chunk))
    reconcile.mark_members(member.pk for member in members if member.kind == ResourceKind.GROUP)
    names = [member.folded_name for member in members[:MAX_AUDITED_NAMES]]
    audit.record(actor, action, group, within=group.org, after={"count": len(members), "members": names})


def _mark_all_members(group: Resource) -> None:
    Resource.objects.members_of([group.pk]).filter(kind=ResourceKind.USER).touch()
    reconcile.mark_members([group.pk])


def _members_by_id(group: Resource, ids: Sequence[str]) -> list[Member]:
    rows = Resource.objects.filter(org=group.org_id).values_list(*Member._fields)
    found = {row[1]: Member(*row) for chunk in chunks(ids) for row in rows.filter(scim_id__in=chunk)}
    return [found[scim_id] for scim_id in ids if scim_id in found]


def _already_in(group: Resource, members: list[Member]) -> list[Member]:
    rows = group.members.values_list("member", flat=True)
    present = {
        pk for chunk in chunks(member.pk for member in members) for pk in rows.filter(member__in=chunk)
    }
    return [member for member in members if member.pk in present]


def _members(memberships: QuerySet[Membership]) -> list[Member]:
    return [Member(*row) for row in memberships.values_list(*(f"member__{name}" for name in Member._fields))]
