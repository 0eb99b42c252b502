"""What the identity providers give back once a person is readmitted, or an account is restored."""

from accounts.actor import Actor
from accounts.models import Names, Organisation, Team, User
from accounts.scim import reconcile
from accounts.scim.access import provider_actor
from accounts.scim.models import Resource
from accounts.services import offboarding
from llmflow.core import config


def readmit(actor: Actor, user: User, org: Organisation) -> None:
    """With the roles that SCIM gives them, which would otherwise wait for the provider's next change."""
    offboarding.readmit(actor, user, org)
    reconcile.mark(Resource.objects.filter(person=user))
    reconcile.catch_up(provider_actor(), config.current())


def given_by_groups(scope: Organisation | Team) -> list[str]:
    """A sentence for each block of the configuration that gives access to the scope itself."""
    active, current = config.current(), Names.load().applied_to
    roles = (current(block) for sso in active.sso_blocks.values() for block in sso.roles)
    maps = (current(block) for jwt in active.jwt_blocks.values() for block in jwt.maps)
    groups = (current(block) for scim in active.scim_blocks.values() for block in scim.groups.values())

    def is_here(block: object) -> bool:
        return getattr(block, scope.kind, None) == scope.name

    later = "from the next reload or change to its members"
    sentences = [
        *(f"The group {each.value} gives the role {each.role} again." for each in roles if is_here(each)),
        *(
            f"The group {each.value} can call again, with new access tokens."
            for each in maps
            if is_here(each)
        ),
        *(
            f"The SCIM group {each.name} gives the role {each.role} again, {later}."
            for each in groups
            if is_here(each)
        ),
    ]
    return list(dict.fromkeys(sentences))
