"""One delivery by webhook or by e-mail."""

import asyncio
import contextlib
import smtplib
from email.message import EmailMessage
from email.utils import formatdate
from typing import Any

import httpx

from llmflow.core.config import Config
from llmflow.core.config.schema.services import Smtp
from llmflow.core.config.secrets import SecretError, read_secret, read_token
from llmflow.core.outbound import machine_trust

TIMEOUT_SECONDS = 10
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Undelivered(Exception):
    """Its text is logged and stored. A webhook's URL is often its secret, so it never holds that."""


async def post(content: dict[str, Any], config: Config) -> None:
    try:
        # Reading a secret and loading the certificates would both stall the event loop.
        client = await asyncio.to_thread(_client, config)
        async with (
            client,
            asyncio.timeout(TIMEOUT_SECONDS),
            client.stream("POST", config.alerts.webhook_url or "", json=content) as response,
        ):
            if not response.is_success:
                raise Undelivered(f"the webhook answered {response.status_code}")
    except SecretError as error:
        raise Undelivered(str(error)) from None
    except (httpx.HTTPError, TimeoutError) as error:
        raise Undelivered(f"the webhook did not answer ({type(error).__name__})") from None


def _client(config: Config) -> httpx.AsyncClient:
    token_file = config.alerts.webhook_token_file
    headers = {"authorization": f"Bearer {read_token(token_file, config)}"} if token_file else {}
    return httpx.AsyncClient(
        headers=headers, timeout=TIMEOUT_SECONDS, verify=machine_trust(), trust_env=False
    )


async def mail(content: dict[str, Any], config: Config) -> None:
    assert config.alerts.smtp
    try:
        await asyncio.to_thread(_send, _message(content, config.alerts.smtp), config.alerts.smtp, config)
    except (OSError, SecretError, UnicodeError) as error:
        raise Undelivered(f"the mail relay did not take it: {error}") from None


def _message(content: dict[str, Any], smtp: Smtp) -> EmailMessage:
    message = EmailMessage()
    message["From"], message["To"] = smtp.sender, ", ".join(smtp.to)
    message["Subject"] = f"[llmflow] {content['text'].rpartition(': ')[0]}"
    message["Date"] = formatdate(usegmt=True)
    message["Message-ID"] = f"<{content['id']}@llmflow>"
    message.set_content(f"{content['text']}\nIt resets at {content['resets_at']}.\n")
    return message


def _send(message: EmailMessage, smtp: Smtp, config: Config) -> None:
    host, port = smtp.server
    with contextlib.closing(smtplib.SMTP(host, port, timeout=TIMEOUT_SECONDS)) as relay:
        relay.ehlo()
        if relay.has_extn("starttls"):
            relay.starttls(context=machine_trust())
        elif smtp.username and host not in LOOPBACK:
            raise Undelivered("the mail relay offers no STARTTLS, so the password was not sent")
        if smtp.username and smtp.password_file:
            relay.login(smtp.username, read_secret(smtp.password_file, config))
        relay.send_message(message)
        # It has the message now, and a bad goodbye must not cause a second one.
        with contextlib.suppress(OSError):
            relay.quit()
