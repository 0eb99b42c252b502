"""The KV v2 API of Vault and OpenBao: one field read, or one field written."""

import ssl
from typing import Any

from llmflow.core.config.schema.dependencies import Vault
from llmflow.core.config.secret_references import VaultReference
from llmflow.core.outbound import NoAnswer, call_json

_REFUSALS = {
    403: "Vault refused the token; check its policy and its expiry",
    503: "Vault is sealed or unavailable",
}


class VaultError(Exception):
    """The message never quotes Vault's answer, which could hold a secret."""


class NotInVault(VaultError):
    """Vault answered, and has no such secret."""


def read_field(vault: Vault, token: str, reference: VaultReference) -> str:
    version = {"version": reference.version} if reference.version else {}
    status, answer = _call(vault, token, "GET", reference, params=version)
    if status == 404:
        raise NotInVault("there is no such secret or version in a KV v2 mount")
    _require_success(status)
    if not isinstance(value := _nested_field(answer, "data", "data", reference.field), str):
        raise NotInVault(f'the secret has no text field "{reference.field}"')
    return value


def write_field(vault: Vault, token: str, reference: VaultReference, value: str) -> None:
    """Leaves the secret's other fields as they are."""
    body = {"data": {reference.field: value}}
    status, answer = _call(vault, token, "PATCH", reference, json=body)
    if status == 404:
        # The secret is new, or its latest version is deleted. With `cas`, the write fails rather than
        # replace what someone else has written since.
        options = {"cas": _nested_field(answer, "data", "version") or 0}
        status, _ = _call(vault, token, "POST", reference, json={**body, "options": options})
    _require_success(status)


def _call(vault: Vault, token: str, method: str, secret: VaultReference, **request: Any) -> tuple[int, Any]:
    url = f"{vault.address.rstrip('/')}/v1/{secret.mount}/data/{secret.path}"
    headers = {"X-Vault-Token": token.encode()}
    if vault.namespace:
        headers["X-Vault-Namespace"] = vault.namespace.encode()
    if method == "PATCH":
        headers["Content-Type"] = b"application/merge-patch+json"
    try:
        return call_json(method, url, headers, _ssl_context(vault), **request)
    except NoAnswer as error:
        raise VaultError(str(error)) from None


def _ssl_context(vault: Vault) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cafile=vault.ca_file) if vault.ca_file else None
    except OSError as error:
        raise VaultError(f"cannot use ca_file {vault.ca_file}: {error.strerror}") from None


def _require_success(status: int) -> None:
    if 300 <= status < 400:
        raise VaultError("Vault redirects, which is never followed; give the active node's address")
    if status not in (200, 204):
        raise VaultError(_REFUSALS.get(status, f"Vault answered {status}"))


def _nested_field(answer: Any, *names: str) -> Any:
    for name in names:
        answer = answer.get(name) if isinstance(answer, dict) else None
    return answer
