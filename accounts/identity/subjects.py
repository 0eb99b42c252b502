"""Reads from a verified token who it is about."""

import time
from typing import NamedTuple

from accounts import credentials, provider_blocks
from accounts.identity import reach
from accounts.identity.claims import TokenClaims, as_text, lookup
from accounts.identity.refusals import SignInRefused
from accounts.models import Organisation
from accounts.models.user_names import is_user_name
from llmflow.core.config.schema.identity import Jwt, Sso
from llmflow.core.spelling import lower_case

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
    # The organisation whose provider vouches for it, or None for the gateway's own.
    org: Organisation | None = None

    @property
    def digest(self) -> str:
        return credentials.digest(f"{self.issuer}\n{self.id}")[:32]

    def proves(self, name: str) -> bool:
        """Whether the provider vouches that this name is the subject's own."""
        return lower_case(name) == self.address or self.is_assigned(name)

    def is_assigned(self, name: str) -> bool:
        return self.name_is_assigned and reach.is_spelling_of(self.org, self.name, name)


def subject_of(claims: TokenClaims, settings: Sso | Jwt, org: Organisation | None = None) -> ProviderSubject:
    """The name is the first valid one of the user name, a verified email address and the subject's ID."""
    found = as_text(lookup(claims, settings.subject_claim))
    if not (found and found.isprintable() and len(found) <= MAX_SUBJECT_LENGTH):
        raise SignInRefused(f'The identity provider sent no usable "{settings.subject_claim}" claim.')
    subject = ProviderSubject(claims["iss"], found, claims.get("iat", time.time() - ASSUMED_AGE_SECONDS))
    address = _verified_address(claims)
    # An organisation's provider can call any address verified, and is believed only for its own domains.
    if org and not provider_blocks.owns_address(org, address):
        address = ""
    is_unproven = settings.username_claim == "email" and _verification(claims) == "false"
    user_name = "" if is_unproven else as_text(lookup(claims, settings.username_claim))
    name = next(filter(is_user_name, (user_name, address, found)), f"person-{subject.digest[:16]}")
    is_assigned = settings.assigns_names and name == user_name
    return subject._replace(name=name, name_is_assigned=is_assigned, address=lower_case(address), org=org)


def _verified_address(claims: TokenClaims) -> str:
    email = as_text(claims.get("email")) if _verification(claims) == "true" else ""
    is_plain = email.isprintable() and len(lower_case(email)) <= MAX_ADDRESS_LENGTH
    return email if is_plain and "@" in email else ""


def _verification(claims: TokenClaims) -> str:
    """Cognito and bridges from SAML send the boolean as text, and some providers as a number."""
    said = str(claims.get("email_verified")).lower()
    return {"1": "true", "0": "false"}.get(said, said)
