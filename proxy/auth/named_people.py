"""Reads from a front end's request whom it is for. The headers are Open WebUI's."""

import re
from collections.abc import Callable

import jwt

from accounts.callers import FrontEnd
from accounts.models.addresses import MAX_ADDRESS_LENGTH
from llmflow.core.spelling import lower_case
from proxy.errors import ApiError

ADDRESS_HEADER, TOKEN_HEADER = "X-OpenWebUI-User-Email", "X-OpenWebUI-User-Jwt"
ISSUER = "open-webui"
CLOCK_SKEW_SECONDS = 60

# Gives a request's header, by its name in lower case and its encoding.
Header = Callable[[bytes, str], str]

_ADDRESS = re.compile(r"[^\s@,<>\N{REPLACEMENT CHARACTER}]+@[^\s@,<>\N{REPLACEMENT CHARACTER}]+")
_RAW_ADDRESS_HEADER, _RAW_TOKEN_HEADER = ADDRESS_HEADER.lower().encode(), TOKEN_HEADER.lower().encode()


def address_in(header: Header, front_end: FrontEnd) -> str:
    """In lower case. Empty for a call of the front end's own. No error repeats what a header held."""
    address, token = header(_RAW_ADDRESS_HEADER, "utf-8").strip(), header(_RAW_TOKEN_HEADER, "utf-8").strip()
    if not (address or token):
        return ""
    if front_end.signing_secret:
        if not token:
            raise _unproven(f"This key has a signing secret, so it takes {TOKEN_HEADER} and no plain header.")
        address = _signed_address(token, front_end.signing_secret)
    elif not address:
        raise _unproven(f"This key has no signing secret with which to check {TOKEN_HEADER}.")
    if len(address) > MAX_ADDRESS_LENGTH or not _ADDRESS.fullmatch(address):
        raise _unproven("The front end must name its user by one e-mail address, in UTF-8.")
    return lower_case(address)


def _signed_address(token: str, secret: str) -> str:
    try:
        claims = jwt.decode(
            token, secret, ["HS256"], {"require": ["exp"]}, issuer=ISSUER, leeway=CLOCK_SKEW_SECONDS
        )
    except jwt.InvalidSignatureError:
        raise _unproven(f"{TOKEN_HEADER} is not signed with this key's signing secret.") from None
    except (jwt.ExpiredSignatureError, jwt.ImmatureSignatureError):
        raise _unproven(f"{TOKEN_HEADER} is not valid at this time. Check the front end's clock.") from None
    except jwt.InvalidTokenError:
        raise _unproven(f'{TOKEN_HEADER} must be an HS256 token with "exp", issued by "{ISSUER}".') from None
    return address if isinstance(address := claims.get("email"), str) else ""


def _unproven(reason: str) -> ApiError:
    return ApiError(403, "invalid_user_header", f"{reason} Tell the front end's admin.")
