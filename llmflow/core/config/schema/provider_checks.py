"""The rules that keep each organisation's identity provider to that organisation."""

from collections.abc import Iterator, Mapping

from llmflow.core.config.problems import Problem
from llmflow.core.config.schema.cluster import Org
from llmflow.core.config.schema.identity import ROLE_SCOPES, Jwt, RoleMapping, Sso


def provider_problems(
    orgs: Mapping[str, Org], sso_blocks: Mapping[str, Sso], jwt_blocks: Mapping[str, Jwt]
) -> Iterator[Problem]:
    owners: dict[str, str] = {}
    for org in orgs.values():
        for domain in org.domains:
            if (owner := owners.setdefault(domain, org.name)) != org.name:
                yield org.source.problem("domains", f'"{domain}" is already a domain of org "{owner}"')
        yield from _roles_elsewhere(org, orgs)
        if org.jwt:
            yield from org.jwt.zero_limits().values()
    for name, sso in sso_blocks.items():
        if "client_secret_file" not in sso.source.attributes and sso_blocks.keys() - {"", name}:
            risk = "another organisation's provider could redeem a code of this client's"
            yield sso.source.problem("client_id", f"client_secret_file is required, or {risk}")
    first: dict[tuple[str, str], Jwt] = {}
    for jwt in jwt_blocks.values():
        if (other := first.setdefault((jwt.issuer, jwt.audience), jwt)) is not jwt:
            message = f"the jwt block on line {other.source.position.line} has the same issuer and audience"
            yield jwt.source.problem("audience", f"{message}, so their tokens cannot be told apart")


def _roles_elsewhere(org: Org, orgs: Mapping[str, Org]) -> Iterator[Problem]:
    """A team that was made through the API is not in the file, so each use of a block checks this again."""
    rule = f'the provider of org "{org.name}" gives roles only there'
    for section in org.provider_sections():
        if isinstance(section, RoleMapping):
            if ROLE_SCOPES.get(section.role) == ("",):
                yield section.source.problem("role", f"{rule}; {section.role} needs the top-level sso block")
            if section.org not in (None, org.name, org.renamed_from):
                yield section.source.problem("org", f'{rule}, and not in "{section.org}"')
        team = getattr(section, "team", None)
        for other in orgs.values():
            if other is not org and team in other.teams:
                yield section.source.problem("team", f'{rule}, and team "{team}" is in org "{other.name}"')
