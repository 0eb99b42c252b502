"""Sends one alert, by webhook or by e-mail."""

import asyncio
from typing import Any

import httpx

from budgets.alerts.webhook_formats import body_for
from llmflow.core.config import Config
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.core.mail import MailNotSent, send_mail
from llmflow.core.outbound import machine_trust

TIMEOUT_SECONDS = 10


class Undelivered(Exception):
    """An alert was not sent. The text is logged and stored, so it omits a webhook's URL, often a secret."""


async def post(content: dict[str, Any], config: Config) -> None:
    try:
        # Reading a secret and loading the certificates would both stall the event loop.
        client = await asyncio.to_thread(_client, config)
        async with (
            client,
            asyncio.timeout(TIMEOUT_SECONDS),
            client.stream(
                "POST", config.alerts.webhook_url or "", json=body_for(config.alerts, content)
            ) as response,
        ):
            if not response.is_success:
                raise Undelivered(f"the webhook answered {response.status_code}")
    except SecretError as error:
        raise Undelivered(str(error)) from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as error:
        raise Undelivered(f"the webhook did not answer ({type(error).__name__})") from None


def _client(config: Config) -> httpx.AsyncClient:
    token_file = config.alerts.webhook_token_file
    headers = {"authorization": f"Bearer {read_token(token_file, config)}"} if token_file else {}
    return httpx.AsyncClient(
        headers=headers, timeout=TIMEOUT_SECONDS, verify=machine_trust(), trust_env=False
    )


async def mail(content: dict[str, Any], config: Config) -> None:
    assert config.alerts.smtp
    subject = content["text"].rpartition(": ")[0]
    body = f"{content['text']}\nIt resets at {content['resets_at']}.\n"
    try:
        await asyncio.to_thread(send_mail, config.alerts.smtp, config, subject, body, content["id"])
    except MailNotSent as error:
        raise Undelivered(str(error)) from None
