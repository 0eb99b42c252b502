"""The outbox for all e-mail. Mail is stored with the change that it tells of, and a job sends it."""

import asyncio
import base64
import contextlib
import logging
import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import orjson
from cryptography.fernet import Fernet, InvalidToken
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone
from django.utils.crypto import salted_hmac

from accounts import credentials
from accounts.models import Address, Mail, User
from accounts.models.addresses import MAX_ADDRESS_LENGTH
from llmflow.core import config
from llmflow.core.config.values import mailbox_of
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job
from llmflow.core.mail import MailNotSent, Undeliverable, send_mail

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
MAX_WAITING = 50_000
FIRST_RETRY = timedelta(seconds=30)
LONGEST_RETRY = timedelta(hours=1)
TRIED_FOR = timedelta(days=3)
# How long a replica has to send what it claimed. After that, another may claim it.
CLAIM_TIMEOUT = timedelta(minutes=5)
# How long a repeat is recognised.
KEPT_FOR = timedelta(days=40)

_LINK = re.compile(r"(https?://\S+/console/\S+)")
_NOT_IN_A_DOMAIN = frozenset(string.punctuation + " ") - {"-"}


class OutboxFull(ValidationError):
    pass


class Message(NamedTuple):
    to: User | str
    subject: str
    body: str
    # A second message with this key is not sent to the same recipient.
    once: str


def is_set_up() -> bool:
    return config.current().alerts.smtp is not None


def queue(to: Iterable[User | str], subject: str, body: str, *, once: str) -> int:
    """The same text for each person or plain address. See `queue_all`."""
    return queue_all([Message(each, subject, body, once) for each in to])


def queue_all(messages: Sequence[Message], *, topic: str = "", tried_for: timedelta = TRIED_FOR) -> int:
    """Call it in the change's transaction. Returns how many are new, or raises `OutboxFull`.

    It skips people who have no address or are disabled, and everyone if there is no relay.
    """
    if not (messages and is_set_up()):
        return 0
    people = [each.to for each in messages if isinstance(each.to, User) and not each.to.disabled]
    addresses, now, cipher = Address.objects.of(people), timezone.now(), _cipher()
    rows = {}
    for to, subject, body, once in messages:
        user, address = (to, addresses.get(to.pk)) if isinstance(to, User) else (None, to)
        if address:
            row = Mail(id=id_of(once, address), user=user, address=address, topic=topic, due_at=now)
            row.created_at, row.give_up_at = now, now + tried_for
            # A line break in a subject would begin another header.
            row.sealed = cipher.encrypt(orjson.dumps([" ".join(subject.split()), body])).decode()
            rows[row.id] = row
    new = rows.keys() - Mail.objects.only("pk").in_bulk(rows)
    if new and Mail.objects.exclude(due_at=None).count() + len(new) > MAX_WAITING:
        raise OutboxFull("Too much mail is waiting for the relay. Tell the gateway's operator.")
    Mail.objects.bulk_create([row for row in rows.values() if row.id in new], ignore_conflicts=True)
    return len(new)


def of_last_day() -> QuerySet[Mail]:
    return Mail.objects.filter(created_at__gt=timezone.now() - timedelta(days=1))


def id_of(once: str, address: str) -> str:
    return credentials.digest(f"{once}\n{address}")[:40]


def is_address(text: str) -> bool:
    """Whether it is one bare address, which a header would carry as it is."""
    local, _, domain = text.rpartition("@")
    try:
        is_bare = mailbox_of(text).username == local
    except ValueError:
        return False
    labels = domain.split(".")
    is_domain = len(labels) > 1 and all(label and not set(label) & _NOT_IN_A_DOMAIN for label in labels)
    return is_bare and is_domain and text.isprintable() and len(text) <= MAX_ADDRESS_LENGTH


def job() -> Job:
    return Job("send-mail", deliver, INTERVAL_SECONDS, on_one_replica=True)


async def deliver() -> None:
    """Stops at a failure that may be the relay's, so that one that is down is not tried for each message."""
    while is_set_up() and (row := await run_query(claim)):
        error = await asyncio.to_thread(send, row)
        await run_query(note_attempt, row, error)
        if error and not isinstance(error, Undeliverable):
            return


def claim() -> Mail | None:
    """What is given up soonest goes first, so a sign-in link does not wait for a class's invitations."""
    now = timezone.now()
    due = Mail.objects.filter(due_at__lte=now)
    if (row := due.order_by("give_up_at").first()) is None:
        return None
    row.attempts += 1
    return row if due.filter(pk=row.pk).update(due_at=now + CLAIM_TIMEOUT, attempts=row.attempts) else None


def send(row: Mail) -> MailNotSent | None:
    active = config.current()
    if row.give_up_at <= timezone.now():
        return Undeliverable(row.last_error or "it was not sent in time")
    if not (smtp := active.alerts.smtp):
        return MailNotSent("no relay is configured")
    try:
        subject, body = orjson.loads(_cipher().decrypt(row.sealed))
        send_mail(replace(smtp, to=(row.address,)), active, subject, body, row.id)
    except InvalidToken:
        return Undeliverable("it was written under another secret key")
    except MailNotSent as error:
        return error
    return None


def note_attempt(row: Mail, error: MailNotSent | None) -> None:
    stored, now = Mail.objects.filter(pk=row.pk), timezone.now()
    if error is None:
        stored.update(due_at=None, sealed="", sent_at=now, last_error="")
        return
    logger.warning("attempt %d to send the mail %s failed: %s", row.attempts, row, error)
    if isinstance(error, Undeliverable):
        stored.update(due_at=None, sealed="", last_error=str(error)[:300])
    else:
        wait = min(FIRST_RETRY * 2 ** min(row.attempts - 1, 10), LONGEST_RETRY)
        stored.update(due_at=now + wait, last_error=str(error)[:300])


def rewrite_waiting(change: Callable[[str], str]) -> None:
    """Changes the subject and the body of all mail that waits, but no link, since none names a person."""

    def outside_links(text: str) -> str:
        parts = _LINK.split(text)
        parts[::2] = map(change, parts[::2])
        return "".join(parts)

    cipher = _cipher()
    for pk, sealed in Mail.objects.exclude(sealed="").values_list("pk", "sealed"):
        with contextlib.suppress(InvalidToken):
            old = orjson.loads(cipher.decrypt(sealed))
            if (new := [outside_links(text) for text in old]) != old:
                resealed = cipher.encrypt(orjson.dumps(new)).decode()
                Mail.objects.filter(pk=pk, sealed=sealed).update(sealed=resealed)


def delete_old() -> None:
    if (old := Mail.objects.filter(created_at__lt=timezone.now() - KEPT_FOR)).exists():
        old.delete()


def _cipher() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(salted_hmac("llmflow.mail", "", algorithm="sha256").digest()))
