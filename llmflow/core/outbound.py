"""HTTP calls to Vault and identity providers, and the certificate authorities that all calls trust."""

import ssl
import time
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import orjson

TIMEOUT_SECONDS = 5
MAX_ANSWER_BYTES = 1024 * 1024


class NoAnswer(Exception):
    """The message never quotes the server, whose answer could hold a secret."""


class Misconfigured(NoAnswer):
    """The address is malformed, or its certificate is not trusted, so trying again will not help."""


@cache
def machine_trust() -> ssl.SSLContext:
    """Trusts the machine's certificate authorities, which unlike httpx's include an institution's own."""
    return ssl.create_default_context()


def trust_in(ca_file: Path | None) -> ssl.SSLContext:
    """Trusts the authorities in that file alone, or else the machine's. Raises ValueError."""
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else machine_trust()
    except OSError as error:
        cause = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise ValueError(f"cannot use ca_file {ca_file}: {cause}") from None


def call_json(
    method: str, url: str, headers: dict[str, Any], trust: ssl.SSLContext | None = None, **request: Any
) -> tuple[int, Any]:
    """The status, and the answer or None if it is not JSON."""
    status, body = fetch(method, url, headers, trust, **request)
    try:
        return status, orjson.loads(body)
    except orjson.JSONDecodeError:
        return status, None


def fetch(
    method: str, url: str, headers: dict[str, Any], trust: ssl.SSLContext | None = None, **request: Any
) -> tuple[int, bytes]:
    """The status and the body. Follows no redirect and uses no proxy."""
    headers = {"Accept": "application/json", **headers, "Accept-Encoding": "identity"}
    try:
        with (
            httpx.Client(verify=trust or machine_trust(), trust_env=False, timeout=TIMEOUT_SECONDS) as client,
            client.stream(method, url, headers=headers, follow_redirects=False, **request) as response,
        ):
            return response.status_code, _read(response)
    except httpx.ConnectError as error:
        kind = Misconfigured if "CERTIFICATE_VERIFY_FAILED" in str(error) else NoAnswer
        raise kind(f"cannot reach {url}: {error}") from None
    except (httpx.InvalidURL, UnicodeError):
        raise Misconfigured(f"cannot call {url}: its host or a header is malformed") from None
    except httpx.HTTPError as error:
        raise NoAnswer(f"no answer from {url}: {type(error).__name__}") from None


def _read(response: httpx.Response) -> bytes:
    body, deadline = bytearray(), time.monotonic() + TIMEOUT_SECONDS
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
            raise NoAnswer(f"the answer is over {MAX_ANSWER_BYTES} bytes or {TIMEOUT_SECONDS} s")
    return bytes(body)
