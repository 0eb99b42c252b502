"""The API of Vault and OpenBao: one field of KV v2 read or written, and the token's own lifetime."""

import time
from typing import Any, NamedTuple

from llmflow.core.config.schema.dependencies import Vault
from llmflow.core.config.secret_references import VaultReference
from llmflow.core.outbound import TIMEOUT_SECONDS, Misconfigured, NoAnswer, call_json, trust_in

# The pauses between tries. No further try begins once a call has taken as long as one timeout.
PAUSE_SECONDS = (0.25, 0.75, 2.0)
# 412 comes from a standby that lags behind the active node.
_WORTH_RETRYING = {412, 429, 500, 502, 503, 504}
_REFUSALS = {
    403: "Vault refused the token; check its policy and its expiry",
    429: "Vault is limiting the rate of requests",
    503: "Vault is sealed or unavailable",
}


class VaultError(Exception):
    """The message never quotes Vault's answer, which could hold a secret."""


class NotInVault(VaultError):
    """Vault itself answered, and has no such secret."""


class Lifetime(NamedTuple):
    # 0 for a token that never ends.
    seconds_left: int
    is_renewable: bool
    # Only a periodic token can be renewed without end.
    is_periodic: bool


def read_field(vault: Vault, token: str, reference: VaultReference) -> str:
    version = {"version": reference.version} if reference.version else {}
    place, status, answer = _call_secret(vault, token, "GET", reference, params=version)
    if status in (403, 404) and _is_vaults_refusal(answer) and place.path.startswith("data/"):
        problem = 'leave out "data/", which belongs in a policy and not in a reference'
        raise (NotInVault if status == 404 else VaultError)(f"Vault answered {status}; {problem}")
    if status == 404 and _is_vaults_refusal(answer):
        raise NotInVault("there is no such secret or version in a KV v2 mount")
    _require(status, answer, "data", "data")
    if not isinstance(value := _nested_field(answer, "data", "data", reference.field), str):
        raise NotInVault(f'the secret has no text field "{reference.field}"')
    return value


def write_field(vault: Vault, token: str, reference: VaultReference, value: str) -> None:
    """Leaves the secret's other fields as they are."""
    body = {"data": {reference.field: value}}
    place, status, answer = _call_secret(vault, token, "PATCH", reference, json=body)
    if status == 404:
        # The secret is new, or its latest version is deleted. With `cas`, the write fails rather than
        # replace what someone else has written since.
        options = {"cas": _nested_field(answer, "data", "version") or 0}
        status, answer = _call(vault, token, "POST", place.route, json={**body, "options": options})
    _require(status, answer, "data", "version")


def look_up_token(vault: Vault, token: str) -> Lifetime:
    status, answer = _call(vault, token, "GET", "auth/token/lookup-self", retries=False)
    if status == 403 and _is_vaults_refusal(answer):
        raise VaultError("Vault refused the token; it has expired, or lacks the policy `default`")
    seconds, found = _require(status, answer, "data", "ttl"), answer["data"]
    is_periodic = bool(found.get("period")) and not found.get("explicit_max_ttl")
    return Lifetime(int(seconds), bool(found.get("renewable")), is_periodic)


def renew_token(vault: Vault, token: str) -> int:
    """Returns the seconds that it has left."""
    status, answer = _call(vault, token, "POST", "auth/token/renew-self", retries=False, json={})
    return int(_require(status, answer, "auth", "lease_duration"))


class _Place(NamedTuple):
    mount: str
    path: str

    @property
    def route(self) -> str:
        return f"{self.mount}/data/{self.path}"


def _call_secret(
    vault: Vault, token: str, method: str, secret: VaultReference, **request: Any
) -> tuple[_Place, int, Any]:
    """A mount's name may hold slashes, so when the first part is not the mount, Vault is asked which is."""
    place = _Place(secret.mount, secret.path)
    status, answer = _call(vault, token, method, place.route, **request)
    if status in (403, 404, 405) and (found := _find_mount(vault, token, secret)) and found != place:
        place = found
        status, answer = _call(vault, token, method, place.route, **request)
    return place, status, answer


def _find_mount(vault: Vault, token: str, secret: VaultReference) -> _Place | None:
    """As `vault kv get` does. Any token that has a right inside a mount may ask."""
    whole = f"{secret.mount}/{secret.path}"
    _, answer = _call(vault, token, "GET", f"sys/internal/ui/mounts/{whole}")
    mount = _nested_field(answer, "data", "path")
    if not isinstance(mount, str) or not whole.startswith(mount):
        return None
    if _nested_field(answer, "data", "options", "version") != "2":
        raise VaultError(f"the mount {mount} is not KV version 2; see `vault kv enable-versioning`")
    return _Place(mount.rstrip("/"), whole.removeprefix(mount))


def _call(
    vault: Vault, token: str, method: str, route: str, *, retries: bool = True, **request: Any
) -> tuple[int, Any]:
    url = f"{vault.address.rstrip('/').removesuffix('/v1')}/v1/{route}"
    # A Vault Proxy may be set to require the second.
    headers = {"X-Vault-Token": token.encode(), "X-Vault-Request": b"true"}
    if vault.namespace:
        headers["X-Vault-Namespace"] = vault.namespace.encode()
    if method == "PATCH":
        headers["Content-Type"] = b"application/merge-patch+json"
    try:
        trust = trust_in(vault.ca_file)
    except ValueError as error:
        raise VaultError(str(error)) from None
    pauses, deadline = list(PAUSE_SECONDS if retries else ()), time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            status, answer = call_json(method, url, headers, trust, **request)
            if status not in _WORTH_RETRYING:
                return status, answer
            failure = _refusal(status)
        except Misconfigured as error:
            raise VaultError(str(error)) from None
        except NoAnswer as error:
            failure = VaultError(str(error))
        if not pauses or time.monotonic() > deadline:
            raise failure
        time.sleep(pauses.pop(0))


def _require(status: int, answer: Any, *names: str) -> Any:
    """That part of a successful answer. A proxy's own page may come with any status, 200 too."""
    if status == 200 and (part := _nested_field(answer, *names)) is not None:
        return part
    if status == 200 or (status in (403, 404) and not _is_vaults_refusal(answer)):
        raise VaultError(f"the answer, with status {status}, is not Vault's; check vault.address")
    raise _refusal(status)


def _refusal(status: int) -> VaultError:
    if 300 <= status < 400:
        return VaultError("Vault redirects, which is never followed; give the active node's address")
    return VaultError(_REFUSALS.get(status, f"Vault answered {status}"))


def _is_vaults_refusal(answer: Any) -> bool:
    """It has a list of errors or, for a deleted version, that version's metadata."""
    errors = _nested_field(answer, "errors")
    if isinstance(errors, list):
        return all(isinstance(error, str) for error in errors)
    return isinstance(_nested_field(answer, "data", "metadata"), dict)


def _nested_field(answer: Any, *names: str) -> Any:
    for name in names:
        answer = answer.get(name) if isinstance(answer, dict) else None
    return answer
