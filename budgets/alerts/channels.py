"""Sends one alert, by webhook or by e-mail."""

import asyncio
from datetime import datetime
from typing import Any

import httpx

from accounts.mail import Message, OutboxFull, queue_all
from budgets.admins import RELATED
from budgets.alerts.recipients import people_to_tell
from budgets.alerts.webhook_formats import body_for
from budgets.models import Alert, Budget
from budgets.wording import local_time
from llmflow.core.config import Config
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.core.links import absolute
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


def mail(alert: Alert, config: Config) -> None:
    """Hands it to the outbox for mail, with a copy for each of those who are concerned."""
    assert config.alerts.smtp
    if not (budget := Budget.objects.filter(pk=alert.budget_id).select_related(*RELATED).first()):
        return
    content = alert.content
    subject, text = content["text"].rpartition(": ")[0], f"{content['text']}\n{_outlook(budget, content)}\n"
    page, choices = (absolute(f"/console/{path}") for path in (f"budgets/{budget.pk}", "alerts"))
    personal = f"{text}\nSee it, raise it or ask for more: {page}\nChoose your alerts: {choices}\n"
    # Someone who is told that it is spent gains nothing from hearing, at the same time, that it nearly is.
    is_overtaken = alert.event == Alert.Event.SOFT_LIMIT and content["spent"] >= content["effective_limit"]
    people = [] if is_overtaken else people_to_tell(budget, alert.event)
    fixed = () if budget.default_id else config.alerts.smtp.to
    messages = [Message(address, subject, text, content["id"]) for address in fixed]
    try:
        queue_all(messages + [Message(person, subject, personal, content["id"]) for person in people])
    except OutboxFull as error:
        raise Undelivered(error.message) from None


def _outlook(budget: Budget, content: dict[str, Any]) -> str:
    end = local_time(datetime.fromisoformat(content["resets_at"]))
    return f"It ends on {end}." if budget.is_grant else f"It resets on {end}."
