"""Single sign-on through mozilla-django-oidc, whose hooks add the checks that the library leaves out.

Its settings come from the `sso` block and from discovery, and its HTTP goes through `provider.call`.
"""

import base64
import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from django.http import HttpRequest
from django.utils import timezone
from mozilla_django_oidc.auth import OIDCAuthenticationBackend
from mozilla_django_oidc.views import OIDCAuthenticationRequestView

from accounts import provider_blocks
from accounts.actor import Actor
from accounts.identity import claims_seen, link_requests, linking, reach, refusal_audit, sso_roles
from accounts.identity.claims import TokenClaims, is_withheld, lookup
from accounts.identity.provider import Provider, ProviderError, SetupFault, body_of, call, json_object
from accounts.identity.refusals import NeedsConfirmation, SignInRefused
from accounts.identity.subjects import ProviderSubject, subject_of
from accounts.identity.verification import (
    InvalidToken,
    SigningKey,
    UnknownKey,
    verify_id_token,
    verify_userinfo,
)
from accounts.models import Organisation, User
from accounts.services import provider_groups
from accounts.services.base import locked_transaction
from llmflow.core import config
from llmflow.core.config.schema.identity import Sso
from llmflow.core.config.secrets import read_secret

logger = logging.getLogger(__name__)

# Signing keys may be refetched this often: an ID token with an unknown key is far likelier new than forged.
MIN_REFRESH_SECONDS = 5
MAX_PROVIDERS_CACHED = 1024
NOT_SET_UP = "Single sign-on is not set up on this gateway."
NOT_FOR_ORG = "Single sign-on is not set up for this organisation."


def settings(org: Organisation | None) -> Sso:
    if not (sso := provider_blocks.blocks_of(org).sso):
        raise SignInRefused(NOT_FOR_ORG if org else NOT_SET_UP, 404)
    return sso


@lru_cache(maxsize=MAX_PROVIDERS_CACHED)
def provider_of(issuer: str, jwks_url: str | None) -> Provider:
    return Provider(issuer, MIN_REFRESH_SECONDS, jwks_url)


def logout_url(org: Organisation | None, id_token: str) -> str | None:
    """The URL at which the browser signs out of the provider too, if the provider has one."""
    sso = settings(org)
    try:
        endpoint = provider_of(sso.issuer, sso.jwks_url).metadata().end_session_endpoint
    except ProviderError:
        return None
    query = urlencode({"client_id": sso.client_id, "id_token_hint": id_token})
    return f"{endpoint}{'&' if '?' in endpoint else '?'}{query}" if endpoint else None


class SsoSettingsMixin:
    def __init__(self, org: Organisation | None) -> None:
        self.org, self.sso = org, settings(org)
        self.provider = provider_of(self.sso.issuer, self.sso.jwks_url)
        self.metadata = self.provider.metadata()
        if not (self.metadata.authorization_endpoint and self.metadata.token_endpoint):
            raise SetupFault("it names no authorization_endpoint or no token_endpoint")
        super().__init__()

    def get_settings(self, name: str, *default: Any) -> Any:
        known = {
            "OIDC_OP_AUTHORIZATION_ENDPOINT": self.metadata.authorization_endpoint.partition("?")[0],
            "OIDC_OP_TOKEN_ENDPOINT": self.metadata.token_endpoint,
            "OIDC_OP_USER_ENDPOINT": self.metadata.userinfo_endpoint,
            "OIDC_RP_CLIENT_ID": self.sso.client_id,
            # `get_token` reads the secret from its file each time that it is needed.
            "OIDC_RP_CLIENT_SECRET": None,
            "OIDC_RP_SCOPES": " ".join(self.sso.scopes),
            "OIDC_AUTHENTICATION_CALLBACK_URL": "sso-callback",
            "OIDC_USE_PKCE": True,
        }
        return known[name] if name in known else default[0]


class AuthorizationRequest(SsoSettingsMixin, OIDCAuthenticationRequestView):
    def get_extra_params(self, request: HttpRequest) -> dict[str, str]:
        """Sets `redirect_uri` from the configuration. The library would build it from the Host header."""
        own = dict(parse_qsl(urlsplit(self.metadata.authorization_endpoint).query))
        # Otherwise the provider signs the same account in again without asking.
        if request.GET.get("prompt") == "login":
            own["prompt"] = "login"
        return own | {"redirect_uri": self.sso.redirect_url}


class Backend(SsoSettingsMixin, OIDCAuthenticationBackend):
    """Handles one sign-in. `authenticate` returns the person or raises, and sets `id_token` and `claims`."""

    id_token = ""
    claims: TokenClaims = {}
    # The person whose sign-in link this browser has used.
    link_holder: User | None = None
    # Why the sign-in is going on without the userinfo endpoint's claims, if it is.
    _userinfo_error: ProviderError | None = None

    def get_token(self, payload: dict[str, Any]) -> dict[str, Any]:
        form = payload | {"redirect_uri": self.sso.redirect_url}
        del form["client_secret"]
        authorization, method = "", "none"
        if self.sso.client_secret_file:
            secret = read_secret(self.sso.client_secret_file, config.current())
            usual = "client_secret_basic" if self.metadata.takes_basic_auth else "client_secret_post"
            if (method := self.sso.token_endpoint_auth_method or usual) == "client_secret_basic":
                pair = f"{quote(form.pop('client_id'), safe='')}:{quote(secret, safe='')}"
                authorization = f"Basic {base64.b64encode(pair.encode()).decode()}"
            else:
                form["client_secret"] = secret
        try:
            with self.provider.waited_for():
                return call("POST", self.metadata.token_endpoint, authorization=authorization, form=form)
        except ProviderError as error:
            # Anyone can make up a code, so this counts as the client's failure and not as an outage.
            if error.code == "invalid_grant":
                raise SignInRefused(
                    "The identity provider did not accept this sign-in's code.", 400
                ) from None
            if error.code in ("invalid_client", "unauthorized_client"):
                settings = f"client_id, client_secret_file and token_endpoint_auth_method, which is {method}"
                raise SetupFault(f"it refused this client ({error.code}); check {settings}") from None
            raise

    def verify_token(self, token: Any, **kwargs: Any) -> TokenClaims:
        return self._verified(lambda keys: verify_id_token(token, keys, self.sso, kwargs["nonce"]))

    def _verified(self, verify: Callable[[Sequence[SigningKey]], TokenClaims]) -> TokenClaims:
        if self.provider.keys_are_stale():
            self._refresh_keys()
        try:
            return verify(self.provider.keys())
        except UnknownKey:
            self._refresh_keys()
        return verify(self.provider.latest_keys())

    def _refresh_keys(self) -> None:
        with self.provider.waited_for():
            self.provider.refresh_keys()

    def store_tokens(self, access_token: Any, id_token: str) -> None:
        self.id_token = id_token

    def get_userinfo(self, access_token: Any, id_token: str, payload: TokenClaims) -> TokenClaims:
        """Merges the userinfo endpoint's claims with the ID token's. The signed token's win."""
        if not (self.metadata.userinfo_endpoint and access_token):
            return payload
        try:
            userinfo = self._fetch_userinfo(access_token)
        except ProviderError as error:
            # Without the user name, the subject would be linked for good to a new person with another name.
            if any(
                lookup(payload, claim) is None for claim in (self.sso.username_claim, self.sso.subject_claim)
            ):
                raise
            logger.warning("signing in on the ID token's claims alone: %s", error)
            self._userinfo_error = error
            return payload
        if userinfo.get("sub") != payload["sub"]:
            raise InvalidToken("userinfo describes another subject")
        # `email_verified` speaks only of the address that came with it.
        if "email" not in payload:
            return {**userinfo, **payload, "email_verified": userinfo.get("email_verified")}
        if userinfo.get("email") != payload["email"]:
            userinfo.pop("email_verified", None)
        return {**userinfo, **payload}

    def _fetch_userinfo(self, access_token: str) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {access_token}", "Accept": "application/json, application/jwt"}
        with self.provider.waited_for():
            body = body_of("GET", self.metadata.userinfo_endpoint, headers)
        if (userinfo := json_object(body)) is not None:
            return userinfo
        signed = body.decode(errors="replace").strip()
        try:
            return dict(self._verified(lambda keys: verify_userinfo(signed, keys, self.sso)))
        except InvalidToken as error:
            raise SetupFault(f"its userinfo cannot be used: {error}") from None

    def get_or_create_user(self, access_token: Any, id_token: str, payload: TokenClaims) -> User:
        self.began_at = timezone.now()
        self.claims = self.get_userinfo(access_token, id_token, payload)
        actor = Actor.operator("single sign-on", "system", self.request.request_id)
        subject = subject_of(self.claims, self.sso, self.org)
        try:
            user = self._person_with_a_role(actor, subject)
        except SignInRefused as refusal:
            refusal_audit.record_refusal(actor, subject, str(refusal))
            claims_seen.note(subject, self.sso, self.claims, [], str(refusal))
            raise
        finally:
            self._note_groups(actor, subject)
        claims_seen.note(
            subject, self.sso, self.claims, sso_roles.matched_blocks(self.org, user, self.claims)
        )
        return user

    def _note_groups(self, actor: Actor, subject: ProviderSubject) -> None:
        """After a refusal too, since that is how the gateway learns that someone has left their groups."""
        identity = linking.identity_of(subject)
        if not identity or identity.user.disabled or not reach.controls(self.org, identity.user):
            return
        unknown = {
            claim
            for claim in {block.claim for block in self.sso.roles}
            if is_withheld(self.claims, claim)
            or (self._userinfo_error and lookup(self.claims, claim) is None)
        }
        matched = sso_roles.matched_claims(self.sso, self.claims)
        provider_groups.note_sign_in(actor, self.org, identity.user, matched, unknown)

    def _person_with_a_role(self, actor: Actor, subject: ProviderSubject) -> User:
        """A refusal rolls back the new identity and person, so that a failed sign-in creates no account."""
        with link_requests.recording(), locked_transaction():
            try:
                user = linking.person_for(actor, subject, self.link_holder)
            except NeedsConfirmation:
                self._blame_userinfo_if_missing("email_verified")
                raise
            if not (user.bindings.in_force().exists() or sso_roles.roles_for(self.org, user, self.claims)):
                self._blame_userinfo_if_missing(*(block.claim for block in self.sso.roles))
                if user.created_at >= self.began_at:
                    # Their verified address might have opened an account that has a role.
                    self._blame_userinfo_if_missing("email_verified")
                raise SignInRefused(self._why_no_role(user, subject))
        return user

    def _blame_userinfo_if_missing(self, *claims: str) -> None:
        """A refusal for want of claims that a failed call might have brought is that call's failure."""
        if self._userinfo_error and any(lookup(self.claims, claim) is None for claim in claims):
            raise self._userinfo_error

    def _why_no_role(self, user: User, subject: ProviderSubject) -> str:
        known = f"The identity provider knows you as {user}, but"
        if any(is_withheld(self.claims, block.claim) for block in self.sso.roles):
            return (
                f"{known} left out your groups, as it does for someone who has very many. "
                "Ask an admin to give you a role by name, or to provision your groups with SCIM."
            )
        if subject.address:
            remedy = f"Ask your team's admin to invite {subject.address}."
        elif user.created_at < self.began_at:
            remedy = f"Ask your team's admin to add you as {user}."
        else:
            remedy = "Ask your team's admin to invite your e-mail address, and open the invitation's link."
        return f"{known} you have no role on this gateway. {remedy}"
