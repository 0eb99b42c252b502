"""Reads the claims of a token: what an identity provider says about a person."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from llmflow.core.spelling import composed

TokenClaims: TypeAlias = Mapping[str, Any]


def has_value(claims: TokenClaims, name: str, value: str) -> bool:
    """Whether a claim is the value, lists it, or has it as a key, which is how Zitadel sends roles.

    Keycloak writes a group as "lab" or as a path, "/lab", so a leading slash is ignored.
    """
    wanted = composed(value).removeprefix("/")
    return any(composed(item).removeprefix("/") == wanted for item in values_of(claims, name))


def values_of(claims: TokenClaims, name: str) -> list[str]:
    found = lookup(claims, name)
    if isinstance(found, Mapping):
        found = [key for key, held in found.items() if held is not None and held is not False]
    return list(filter(None, map(as_text, found if isinstance(found, list) else [found])))


def as_text(value: object) -> str:
    """One value as text, or empty. An ID may come as a number, and a SAML attribute as a list of one."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return str(value) if type(value) in (str, int) else ""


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
