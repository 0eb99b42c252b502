"""The server's lease, as the gateway's `/admin/servers/{name}` grants it."""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

import httpx

from llmflow.core.config.schema import Config
from llmflow.core.config.secret_references import FileReference
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.joining.errors import JoinError
from llmflow.joining.options import Options

TIMEOUT_SECONDS = 10


class NoAnswer(JoinError):
    """The gateway is down or busy, which says nothing against this server."""


class Refused(JoinError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Renewal:
    is_new: bool
    # Whether the gateway has begun to drain it, since its job is about to end.
    is_ending: bool
    # Whether it is draining on every replica, and runs nothing.
    is_drained: bool


class Lease:
    def __init__(self, client: httpx.AsyncClient, options: Options) -> None:
        self._client, self._options = client, options
        self._url = f"{options.gateway}/admin/servers/{quote(options.name, safe='')}"
        self._token = self._read_token()

    async def renew(self, ends_at: datetime | None, *, drain: bool = False) -> Renewal:
        """Also joins, at first or after the lease has run out."""
        options = self._options
        body = {
            "model": options.model,
            "base_url": options.url,
            "max_active": options.max_active,
            "lease": f"{round(options.lease * 1000)}ms",
            "ends_at": ends_at and ends_at.isoformat(),
            "drain": drain,
        }
        response = await self._send("PUT", json={name: value for name, value in body.items() if value})
        try:
            answer = response.json()
            return Renewal(response.status_code == 201, answer["drain_cause"] == "ends_at", answer["drained"])
        except (ValueError, LookupError, TypeError):
            raise Refused(self._not_a_gateway(response), response.status_code) from None

    async def give_up(self) -> None:
        """With the address, so that it cannot remove another server that has taken the name."""
        await self._send("DELETE", params={"base_url": self._options.url})

    async def _send(self, method: str, **content: Any) -> httpx.Response:
        gateway, headers = self._options.gateway, {"authorization": f"Bearer {self._token}"}
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                response = await self._client.request(
                    method, self._url, headers=headers, timeout=None, **content
                )
        except (httpx.RequestError, TimeoutError) as error:
            raise NoAnswer(f"cannot reach {gateway} ({str(error) or 'no answer'})") from None
        if response.is_success:
            return response
        if response.is_server_error or response.status_code in (408, 429):
            raise NoAnswer(f"{gateway} answers {response.status_code}")
        if response.status_code == 401:
            # The operator may have changed the token, in the gateway and in this file.
            self._token = self._read_token()
        try:
            message = f"the gateway refused: {response.json()['error']['message']}"
        except (ValueError, LookupError, TypeError):
            message = self._not_a_gateway(response)
        raise Refused(message, response.status_code)

    def _not_a_gateway(self, response: httpx.Response) -> str:
        return f"{self._url} answered {response.status_code}, and not as llmflow would; check --gateway"

    def _read_token(self) -> str:
        try:
            return read_token(FileReference(self._options.token_file), Config())
        except SecretError as error:
            raise JoinError(str(error)) from None
