"""Sends e-mail through the relay that the configuration names."""

import contextlib
import smtplib
from email.utils import formatdate

from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from llmflow.core.config import Config
from llmflow.core.config.schema.dependencies import Smtp
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.outbound import machine_trust

TIMEOUT_SECONDS = 10
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class MailNotSent(Exception):
    """Its text names the cause, and never holds the password."""


def send_mail(smtp: Smtp, config: Config, subject: str, body: str, message_id: str) -> None:
    """Blocks until the relay has the message. Give a retry the same ID, so that a copy can be recognised."""
    headers = {"Date": formatdate(usegmt=True), "Message-ID": f"<{message_id}@llmflow>"}
    message = EmailMessage(f"[llmflow] {subject}", body, smtp.sender, smtp.to, headers=headers)
    host, port = smtp.server
    backend = EmailBackend(host, port, timeout=TIMEOUT_SECONDS)
    try:
        backend.open()
        assert backend.connection
        _secure_and_log_in(backend.connection, smtp, config)
        backend.send_messages([message])
    except (OSError, SecretError, ValueError) as error:
        raise MailNotSent(f"the mail relay did not take it: {error}") from None
    finally:
        # A failed QUIT is no failed delivery, and reporting one would have the message sent twice.
        with contextlib.suppress(OSError):
            backend.close()


def _secure_and_log_in(relay: smtplib.SMTP, smtp: Smtp, config: Config) -> None:
    """Django uses STARTTLS always or never. We use it whenever the relay offers it."""
    host, _ = smtp.server
    relay.ehlo()
    if relay.has_extn("starttls"):
        relay.starttls(context=machine_trust())
    elif smtp.username and host not in LOOPBACK:
        raise MailNotSent("the mail relay offers no STARTTLS, so the password was not sent")
    if smtp.username and smtp.password_file:
        relay.login(smtp.username, read_secret(smtp.password_file, config))
