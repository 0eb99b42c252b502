"""Mails a sign-in link to a guest: someone whose address a mailed link proved, and who has no provider.

A request only joins a queue, so that neither its answer nor its duration says whether the address is known.
"""

import time
from collections import deque
from datetime import timedelta

from django.utils import timezone

from accounts import mail
from accounts.actor import Actor
from accounts.auth_failures import network_of
from accounts.identity import session_store
from accounts.identity.refusals import SignInRefused
from accounts.models import Address, User
from accounts.services.base import locked_transaction
from llmflow.core import config
from llmflow.core.addresses import IPAddress
from llmflow.core.allowances import Allowances
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from llmflow.core.links import absolute
from llmflow.core.spelling import lower_case

TOPIC = "sign-in"
INTERVAL_SECONDS = 1
MAX_WAITING = 1000
# A class behind one address can all ask at once.
BURST_FROM_A_NETWORK, PER_SECOND_FROM_A_NETWORK = 200, 0.2
# The most links that one person gets in each time.
MOST_LINKS = {timedelta(minutes=1): 1, timedelta(hours=1): 5}


class Requests:
    """Those that this process has taken and not yet answered."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, str]] = deque()
        self._allowances = Allowances(BURST_FROM_A_NETWORK, PER_SECOND_FROM_A_NETWORK)

    def take(self, address: str, client: IPAddress | None, request_id: str) -> None:
        network, now = network_of(client), time.monotonic()
        if self._allowances.left(network, now) < 1 or len(self._waiting) >= MAX_WAITING:
            raise SignInRefused("Too many links have been asked for. Try again in a minute.", 429)
        self._allowances.spend(network, 1, now)
        self._waiting.append((lower_case(address), request_id))

    def answer(self) -> None:
        for _ in range(len(self._waiting)):
            _mail_link(*self._waiting.popleft())

    def job(self) -> Job:
        async def work() -> None:
            if self._waiting:
                await run_query(self.answer, deadline=60)

        return Job("mail-sign-in-links", work, INTERVAL_SECONDS, at_stop=True)


requests = Requests()


def _mail_link(address: str, request_id: str) -> None:
    user = Address.objects.filter(source=Address.Source.MAIL).holders([address]).get(address)
    if not (user and _is_guest(user, address)) or _has_had_enough(user):
        return
    with locked_transaction():
        if _has_had_enough(user):
            return
        secret = session_store.create_login_link(Actor.operator("sign-in page", "system", request_id), user)
        lifetime = session_store.LOGIN_LINK_LIFETIME
        body = (
            f"To sign in as {user}, open:\n\n{absolute(f'/console/link/{secret}')}\n\n"
            f"The link works once, for {lifetime.seconds // 60} minutes. "
            "If you did not ask for it, ignore this mail.\n"
        )
        mail.queue_all(
            [mail.Message(user, "Your sign-in link", body, secret)], topic=TOPIC, tried_for=lifetime
        )


def _is_guest(user: User, address: str) -> bool:
    """Mail must not be a way round the checks of a provider that could let them in."""
    if user.disabled or user.has_provider or Address.objects.of([user])[user.pk] != address:
        return False
    active, held = config.current(), user.bindings.in_force()
    if (org := active.org_of_address(address)) and org in active.sso_blocks:
        held = held.exclude(team__org__name=org).exclude(org__name=org)
    return held.exists()


def _has_had_enough(user: User) -> bool:
    sent, now = user.mails.filter(topic=TOPIC), timezone.now()
    return any(sent.filter(created_at__gt=now - span).count() >= most for span, most in MOST_LINKS.items())
