"""Finds an organisation's `sso`, `jwt` and `scim` blocks. In place of one, None means the top level.

The file and the database may know an organisation by different names, until this replica has reloaded.
"""

from collections.abc import Iterable
from typing import TypeVar
from urllib.parse import urlencode

from accounts.models import Names, Organisation, Team
from llmflow.core import config
from llmflow.core.config.schema.identity import ProviderBlocks
from llmflow.core.config.sections import Section

S = TypeVar("S", bound=Section)

_NO_BLOCKS = ProviderBlocks()


def org_named(name: str) -> Organisation | None:
    """Takes any name that it has had, or an empty one. Raises `Organisation.DoesNotExist`."""
    return Organisation.objects.get(name=Names.load().current("org", name)) if name else None


def name_in_file(org: Organisation) -> str:
    declared = config.current().orgs
    if org.name in declared:
        return org.name
    return next(iter(Names.load().every("org", org.name) & declared.keys()), org.name)


def blocks_of(org: Organisation | None) -> ProviderBlocks:
    """A disabled organisation has no provider."""
    if org is None:
        return config.current()
    return _NO_BLOCKS if org.disabled else config.current().orgs.get(name_in_file(org), _NO_BLOCKS)


def has_provider(org: Organisation) -> bool:
    return any(blocks_of(org).provider_sections())


def issuers_of(blocks: ProviderBlocks) -> set[str]:
    return {block.issuer for block in (blocks.sso, blocks.jwt) if block}


def orgs_by_issuer() -> dict[str, set[str]]:
    """Several organisations may use one issuer, as they do with Google's."""
    found: dict[str, set[str]] = {}
    for org, blocks in config.current().providers.items():
        for issuer in issuers_of(blocks):
            found.setdefault(issuer, set()).add(org)
    return found


def owns_address(org: Organisation, address: str) -> bool:
    return config.current().org_of_address(address) == name_in_file(org)


def owner_of_address(address: str) -> Organisation | None:
    return org_named(config.current().org_of_address(address) or "")


def in_force(org: Organisation | None, mappings: Iterable[S]) -> list[S]:
    """A provider's `role`, `map` or `group` blocks, under current names, without any for another's teams."""
    current = list(map(Names.load().applied_to, mappings)) if mappings else []
    if org is None or not current:
        return current
    teams = set(Team.objects.filter(org=org).values_list("name", flat=True))
    return [
        block
        for block in current
        if getattr(block, "team", None) in teams or getattr(block, "org", None) == org.name
    ]


def sign_in_path(org: Organisation | None, then: str) -> str:
    return "/admin/login?" + urlencode(({"org": org.name} if org else {}) | {"next": then}, safe="/")


def sign_in_url(org: Organisation | None) -> str | None:
    """Where single sign-on begins, on the host at which it ends, since its cookie belongs to that host."""
    if not (sso := blocks_of(org).sso):
        return None
    return sso.redirect_url.removesuffix("/admin/callback") + sign_in_path(org, "/console/")
