"""Reads the claims of a token: what an identity provider says about a person."""

from collections.abc import Mapping
from typing import Any, TypeAlias

TokenClaims: TypeAlias = Mapping[str, Any]


def has_value(claims: TokenClaims, name: str, value: str) -> bool:
    """Whether a claim, which is a string or a list of strings, is or contains the value.

    Keycloak writes a group as "lab" or as a path, "/lab", so a leading slash is ignored.
    """
    found = lookup(claims, name)
    items = found if isinstance(found, list) else [found]
    return any(isinstance(item, str) and item.removeprefix("/") == value.removeprefix("/") for item in items)


def is_withheld(claims: TokenClaims, name: str) -> bool:
    """Whether the provider left the claim out, as Entra ID does with someone who has many groups."""
    external_claims = claims.get("_claim_names")
    is_external = isinstance(external_claims, dict) and name in external_claims
    return name not in claims and (is_external or (name == "groups" and bool(claims.get("hasgroups"))))


def lookup(claims: TokenClaims, name: str) -> Any:
    """A claim's value. A dotted name, such as `realm_access.roles`, may also be a path into a claim."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for step in name.split("."):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found
