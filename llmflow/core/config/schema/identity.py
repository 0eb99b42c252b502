"""The blocks for identity providers: access tokens, single sign-on and SCIM."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import idna

from llmflow.core.config import values
from llmflow.core.config.problems import Problem
from llmflow.core.config.secret_references import SecretReference, secret
from llmflow.core.config.sections import (
    Section,
    attribute,
    label,
    labelled_blocks,
    optional_block,
    repeated_blocks,
)

MAX_SESSION_SECONDS = 168 * 3600

# Where each role can be held; "" is the whole gateway.
ROLE_SCOPES = {
    "proxy_admin": ("",),
    "proxy_viewer": ("",),
    "org_admin": ("org",),
    "team_admin": ("team",),
    "member": ("team",),
    "viewer": ("org", "team"),
}


def domain(value: object) -> str:
    """The part of an address after its @, in the one spelling in which domains are compared."""
    if not re.fullmatch(
        r"[a-z0-9-]+(\.[a-z0-9-]+)+", spelt := ascii_domain(values.text(value).removeprefix("@"))
    ):
        raise ValueError('must be a domain, like "north.example", which covers its subdomains too')
    return spelt


def ascii_domain(text: str) -> str:
    """Empty if the text is no domain."""
    try:
        return idna.encode(text, uts46=True).decode()
    except UnicodeError:
        return ""


@dataclass(frozen=True, kw_only=True)
class TeamMapping(Section):
    claim: str | None = attribute(values.text, None)
    value: str = attribute(values.text)
    team: str = attribute(values.name)
    project: str | None = attribute(values.name, None)


@dataclass(frozen=True, kw_only=True)
class Jwt(Section):
    issuer: str = attribute(values.secure_url)
    audience: str = attribute(values.text)
    type: str | None = attribute(values.text, None)
    jwks_url: str | None = attribute(values.secure_url, None)
    subject_claim: str = attribute(values.text, "sub")
    username_claim: str = attribute(values.text, "preferred_username")
    assigns_names: bool = attribute(values.boolean, False)
    groups_claim: str = attribute(values.text, "groups")
    clock_skew: float = attribute(values.duration, "1m")
    min_refresh: float = attribute(values.duration, "1m")
    rpm: int | None = attribute(values.whole(0, 2**31 - 1), None)
    tpm: int | None = attribute(values.whole(0, 2**31 - 1), None)
    max_inflight: int | None = attribute(values.whole(0, 2**31 - 1), None)
    maps: tuple[TeamMapping, ...] = repeated_blocks("map", TeamMapping)

    def check(self) -> Iterator[Problem]:
        if not self.maps:
            yield self.source.problem("", "jwt needs at least one map block, or no token would be accepted")

    def zero_limits(self) -> dict[str, Problem]:
        """They are not among the block's problems, since a file that a release accepted must still start."""
        remedy = "must be 1 or more: leave it out for no limit, and suspend a key to stop its person"
        names = [name for name in ("rpm", "tpm", "max_inflight") if getattr(self, name) == 0]
        return {name: self.source.problem(name, f"{name} {remedy}") for name in names}


@dataclass(frozen=True, kw_only=True)
class RoleMapping(Section):
    claim: str = attribute(values.text, "groups")
    value: str = attribute(values.text)
    role: str = attribute(values.one_of(*ROLE_SCOPES))
    org: str | None = attribute(values.name, None)
    team: str | None = attribute(values.name, None)

    def check(self) -> Iterator[Problem]:
        scope = "".join(name for name in ("org", "team") if name in self.source.attributes)
        if self.role and scope not in ROLE_SCOPES[self.role]:
            needs = " or ".join(ROLE_SCOPES[self.role]) or "neither org nor team"
            yield self.source.problem("role", f"the role {self.role} takes {needs}")


@dataclass(frozen=True, kw_only=True)
class Sso(Section):
    issuer: str = attribute(values.secure_url)
    client_id: str = attribute(values.text)
    client_secret_file: SecretReference | None = attribute(secret, None)
    token_endpoint_auth_method: str | None = attribute(
        values.one_of("client_secret_basic", "client_secret_post"), None
    )
    jwks_url: str | None = attribute(values.secure_url, None)
    redirect_url: str = attribute(values.secure_url)
    scopes: tuple[str, ...] = attribute(values.list_of(values.text), ["openid", "profile", "email"])
    subject_claim: str = attribute(values.text, "sub")
    username_claim: str = attribute(values.text, "preferred_username")
    assigns_names: bool = attribute(values.boolean, False)
    session_ttl: float = attribute(values.duration, "8h")
    roles: tuple[RoleMapping, ...] = repeated_blocks("role", RoleMapping)

    def check(self) -> Iterator[Problem]:
        if self.session_ttl > MAX_SESSION_SECONDS:
            yield self.source.problem("session_ttl", 'session_ttl must be at most "168h"')
        if self.redirect_url and not self.redirect_url.endswith("/admin/callback"):
            yield self.source.problem("redirect_url", "redirect_url must end in /admin/callback")
        if self.token_endpoint_auth_method and "client_secret_file" not in self.source.attributes:
            yield self.source.problem("token_endpoint_auth_method", "there is no client_secret_file to send")
        if "openid" not in self.scopes:
            yield self.source.problem("scopes", 'scopes must include "openid"')


@dataclass(frozen=True, kw_only=True)
class GroupMapping(Section):
    name: str = label(values.text)
    team: str = attribute(values.name)
    role: str = attribute(values.one_of("member", "team_admin", "viewer"), "member")


@dataclass(frozen=True, kw_only=True)
class Scim(Section):
    token_file: SecretReference = attribute(secret)
    base_url: str | None = attribute(values.base_url, None)
    groups: Mapping[str, GroupMapping] = labelled_blocks("group", GroupMapping)


@dataclass(frozen=True, kw_only=True)
class ProviderBlocks(Section):
    """The blocks that the top level may hold for the whole gateway, and an `org` block for itself."""

    jwt: Jwt | None = optional_block(Jwt)
    sso: Sso | None = optional_block(Sso)
    scim: Scim | None = optional_block(Scim)

    def provider_sections(self) -> Iterator[Section]:
        """These blocks, and every block inside them."""
        for section in filter(None, (self.jwt, self.sso, self.scim)):
            yield from section.walk()
