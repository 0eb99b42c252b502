"""Reads from a verified token who it is about."""

import time
from typing import NamedTuple, TypeGuard

from django.core.exceptions import ValidationError

from accounts import credentials
from accounts.identity.claims import TokenClaims, lookup
from accounts.identity.refusals import SignInRefused
from accounts.models import User
from llmflow.core.config.schema.identity import Jwt, Sso

MAX_SUBJECT_LENGTH = 255
MAX_ADDRESS_LENGTH = 254
# The age assumed for an access token that has no `iat`.
ASSUMED_AGE_SECONDS = 24 * 3600


class ProviderSubject(NamedTuple):
    issuer: str
    id: str
    # The token's `iat`.
    issued_at: float
    # The name of the person to link or create, if the subject has no identity yet.
    name: str = ""
    # Whether the operator has said that people cannot choose that name.
    name_is_assigned: bool = False
    # The e-mail address that the provider has verified, in lower case.
    address: str = ""

    @property
    def digest(self) -> str:
        return credentials.digest(f"{self.issuer}\n{self.id}")[:32]

    def proves(self, name: str) -> bool:
        """Whether the provider vouches that this name is the subject's own."""
        return name.lower() == self.address or (self.name_is_assigned and name.lower() == self.name.lower())


def subject_of(claims: TokenClaims, settings: Sso | Jwt) -> ProviderSubject:
    """The name is the first valid one of the user name, a verified email address and the subject's ID."""
    found = lookup(claims, settings.subject_claim)
    if not (isinstance(found, str) and found.isprintable() and 0 < len(found) <= MAX_SUBJECT_LENGTH):
        raise SignInRefused(f'The identity provider sent no usable "{settings.subject_claim}" claim.')
    subject = ProviderSubject(claims["iss"], found, claims.get("iat", time.time() - ASSUMED_AGE_SECONDS))
    address = _verified_address(claims)
    is_unproven = settings.username_claim == "email" and claims.get("email_verified") in (False, "false")
    user_name = None if is_unproven else lookup(claims, settings.username_claim)
    name = next(filter(_can_be_name, (user_name, address, found)), f"person-{subject.digest[:16]}")
    is_assigned = settings.assigns_names and name == user_name
    return subject._replace(name=name, name_is_assigned=is_assigned, address=address.lower())


def _verified_address(claims: TokenClaims) -> str:
    email = claims.get("email")
    if not (isinstance(email, str) and claims.get("email_verified") in (True, "true")):
        return ""
    # Beyond ASCII, lower case could turn one person's address into another's.
    is_plain = email.isascii() and email.isprintable() and len(email) <= MAX_ADDRESS_LENGTH
    return email if is_plain and "@" in email else ""


def _can_be_name(name: object) -> TypeGuard[str]:
    if not isinstance(name, str):
        return False
    try:
        User(name=name).clean_fields()
    except ValidationError:
        return False
    return True
