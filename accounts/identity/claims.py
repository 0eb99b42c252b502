"""Reads what a provider says about a person."""

from collections.abc import Mapping
from typing import Any, TypeAlias

TokenClaims: TypeAlias = Mapping[str, Any]


def holds(claims: TokenClaims, name: str, value: str) -> bool:
    """Whether a claim, which is a string or a list of them, holds the value.

    Keycloak writes a group as "lab" or as its path, "/lab". The rest of a path tells groups apart.
    """
    found = lookup(claims, name)
    held = found if isinstance(found, list) else [found]
    return any(isinstance(item, str) and item.removeprefix("/") == value.removeprefix("/") for item in held)


def is_withheld(claims: TokenClaims, name: str) -> bool:
    """Entra ID leaves out the groups of someone who has many. They are then unknown, not none."""
    elsewhere = claims.get("_claim_names")
    pointed_to = isinstance(elsewhere, dict) and name in elsewhere
    return name not in claims and (pointed_to or (name == "groups" and bool(claims.get("hasgroups"))))


def lookup(claims: TokenClaims, name: str) -> Any:
    """A name that is no claim is tried as a path into one, such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for step in name.split("."):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found
