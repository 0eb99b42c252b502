"""Follows groups that are members of groups. Each is visited once, so a cycle is harmless."""

from collections.abc import Iterable

from accounts.scim.models import Membership, chunks


def groups_within(groups: Iterable[int]) -> set[int]:
    """These groups, and every group inside them at any depth."""
    found = frontier = set(groups)
    while frontier:
        nested = Membership.objects.filter(is_nested=True).values_list("member", flat=True)
        frontier = {inner for chunk in chunks(frontier) for inner in nested.filter(group__in=chunk)} - found
        found = found | frontier
    return found


def names_of_groups_above(members: list[int]) -> dict[int, set[str]]:
    """For each member, the folded names of the groups that it is in, at any depth."""
    parents: dict[int, dict[int, str]] = {}
    frontier = set(members)
    while frontier:
        parents |= {member: {} for member in frontier}
        for chunk in chunks(frontier):
            rows = Membership.objects.filter(member__in=chunk)
            for member, group, name in rows.values_list("member", "group", "group__folded_name"):
                parents[member][group] = name
        frontier = {group for member in frontier for group in parents[member] if group not in parents}
    return {member: _names_above(parents, member) for member in members}


def _names_above(parents: dict[int, dict[int, str]], member: int) -> set[str]:
    reached: dict[int, str] = {}
    pending = [member]
    while pending:
        above = parents[pending.pop()]
        pending += above.keys() - reached.keys()
        reached |= above
    return set(reached.values())
