"""Keeps an organisation's provider to that organisation's people. The top-level provider reaches everyone.

Whoever runs a provider can make it send any subject, name or address. So to an organisation's provider,
anyone out of its reach does not exist, and it can take no name that could be meant for someone else.
"""

from itertools import chain

from accounts import audit, held_roles, provider_blocks
from accounts.actor import Actor
from accounts.models import Names, Organisation, Team, User
from accounts.models.user_names import is_user_name
from accounts.roles import ScopedRole
from llmflow.core import config
from llmflow.core.spelling import are_alike, fold


def controls(org: Organisation | None, user: User) -> bool:
    """Whether the provider may sign in as, change and give roles to this person."""
    return org is None or (user.home_org_id == org.pk and not has_role_over_others(org, user))


def may_find(org: Organisation | None, user: User) -> bool:
    """Whether a name or an address from the provider may mean this person. Linking them takes more."""
    if org is None or user.home_org_id:
        return controls(org, user)
    if has_role_over_others(org, user):
        return False
    own = [provider_blocks.owns_address(org, address) for address in _addresses(org, user)]
    if any(own):
        return True
    identities = list(user.identities.all())
    # An admin has added them in advance, under the name that this provider would give them.
    if user.name.endswith(qualified(org.name, "")) and not identities:
        return True
    users_of = provider_blocks.orgs_by_issuer()
    alone = {provider_blocks.name_in_file(org)}
    linked_here = [users_of.get(identity.issuer) == alone for identity in identities]
    is_tied = all(linked_here) if linked_here else not own and bool(_roles(user))
    return is_tied and may_take_over(org, user)


def may_take_over(org: Organisation | None, user: User) -> bool:
    """Whether someone who was found may become the organisation's without a gateway admin's word."""
    if org is None or user.home_org_id:
        return controls(org, user)
    teams = set(Team.objects.filter(org=org).values_list("name", flat=True))
    if any(role.org != org.name and role.team not in teams for role in _roles(user)):
        return False
    owners = {config.current().org_of_address(address) for address in _addresses(org, user)}
    has_keys_elsewhere = user.keys.live().exclude(team__org=org).exists()
    return owners <= {None, provider_blocks.name_in_file(org)} and not has_keys_elsewhere


def take_over(actor: Actor, org: Organisation | None, user: User) -> None:
    """Call it under the lock."""
    if org and user.home_org_id != org.pk:
        before = {"home_org": user.home_org} if user.home_org else None
        user.home_org = org
        user.save(update_fields=["home_org"])
        audit.record(actor, "user.home_set", user, within=org, before=before, after={"home_org": org})


def has_role_over_others(org: Organisation, user: User) -> bool:
    """Whether they have one on the whole gateway, or on the whole of another organisation."""
    return any(not role.team and role.org != org.name for role in _roles(user))


def namesake(org: Organisation | None, name: str) -> User | None:
    """The person whom the provider means by this name."""
    org_names = sorted(Names.load().every("org", org.name)) if org else []
    for spelling in (name, *(qualified(org_name, name) for org_name in org_names)):
        if (user := User.objects.named(spelling).first()) and may_find(org, user):
            return user
    return None


def usual_name(org: Organisation | None, name: str) -> str:
    """An address in the organisation's domains is its own. Any other name gets the organisation's added."""
    return name if org is None or provider_blocks.owns_address(org, name) else qualified(org.name, name)


def free_name(org: Organisation | None, name: str, unique: str, holder: User | None = None) -> str:
    """What to call someone whom the provider calls `name`. `unique` stands in if every spelling is taken."""
    if org is None:
        return name
    for spelling in filter(is_user_name, (usual_name(org, name), qualified(org.name, name))):
        if User.objects.named(spelling).first() in (None, holder):
            return spelling
    return qualified(org.name, f"person-{unique[:16]}")


def is_spelling_of(org: Organisation | None, given: str, name: str) -> bool:
    """Whether `name` is what the gateway calls someone whom the provider calls `given`."""
    return are_alike(name, given) or (org is not None and are_alike(name, qualified(org.name, given)))


def qualified(org_name: str, name: str) -> str:
    """It has no dot after the last @, so that it is never anyone's e-mail address."""
    return f"{name}@{org_name.replace('.', '-')}"


def _roles(user: User) -> list[ScopedRole]:
    """With those that have lapsed, since the next sign-in brings them back."""
    return [held.scoped for held in held_roles.roles_held([user.pk])[user.pk]]


def _addresses(org: Organisation, user: User) -> list[str]:
    proven = (rows.values_list("address", flat=True) for rows in (user.identities, user.addresses))
    known = [user.name, *chain.from_iterable(proven)]
    return [text for text in known if "@" in fold(text) and not text.endswith(qualified(org.name, ""))]
