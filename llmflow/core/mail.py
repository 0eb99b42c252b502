"""Sends e-mail through the relay that the configuration names."""

import base64
import contextlib
import smtplib
import ssl
from collections.abc import Iterator
from email.utils import formatdate

from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from llmflow.core.config import Config
from llmflow.core.config.schema.dependencies import Smtp
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.config.values import is_loopback
from llmflow.core.outbound import trust_in

TIMEOUT_SECONDS = 10
IMPLICIT_TLS_PORT = 465


class MailNotSent(Exception):
    """Its text names the cause, and never holds the password."""


def send_mail(smtp: Smtp, config: Config, subject: str, body: str, message_id: str) -> None:
    """Blocks until the relay has the message. Give a retry the same ID, so that a copy can be recognised."""
    headers = {"Date": formatdate(usegmt=True), "Message-ID": f"<{message_id}@llmflow>"}
    message = EmailMessage(f"[llmflow] {subject}", body, smtp.sender, smtp.to, headers=headers)
    with connected(smtp, config) as backend:
        backend.send_messages([message])


@contextlib.contextmanager
def connected(smtp: Smtp, config: Config) -> Iterator[EmailBackend]:
    """The relay, ready to take a message."""
    host, port = smtp.server
    is_implicit = smtp.tls == "implicit" or (smtp.tls == "auto" and port == IMPLICIT_TLS_PORT)
    backend = EmailBackend(host, port, use_ssl=is_implicit, timeout=TIMEOUT_SECONDS)
    try:
        backend.ssl_context = trust = _trust(smtp)
        backend.open()
        assert backend.connection
        backend.connection.ehlo_or_helo_if_needed()
        if not is_implicit:
            _start_tls(backend.connection, smtp, trust)
        if smtp.username and smtp.password_file:
            _log_in(backend.connection, smtp.username, read_secret(smtp.password_file, config))
        yield backend
    except ssl.SSLCertVerificationError as error:
        problem = f"the mail relay's certificate is not trusted ({error.verify_message}); see ca_file"
        raise MailNotSent(problem) from None
    except (OSError, SecretError, ValueError) as error:
        raise MailNotSent(f"the mail relay did not take it: {error}") from None
    finally:
        # A failed QUIT is no failed delivery, and reporting one would have the message sent twice.
        with contextlib.suppress(OSError):
            backend.close()


def _trust(smtp: Smtp) -> ssl.SSLContext:
    if smtp.ca_file or not is_loopback(smtp.server.host):
        return trust_in(smtp.ca_file)
    # Postfix comes with a self-signed certificate, and on loopback nobody can stand in between.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    return unverified


def _start_tls(relay: smtplib.SMTP, smtp: Smtp, trust: ssl.SSLContext) -> None:
    """Django uses STARTTLS always or never. We use it whenever the relay offers it."""
    if relay.has_extn("starttls"):
        relay.starttls(context=trust)
        relay.ehlo()
    elif smtp.tls == "starttls" or smtp.ca_file:
        raise MailNotSent("the mail relay offers no STARTTLS, which tls or ca_file asks for")
    elif smtp.username and not is_loopback(smtp.server.host):
        raise MailNotSent("the mail relay offers no STARTTLS, so the password was not sent")


def _log_in(relay: smtplib.SMTP, username: str, password: str) -> None:
    if (username + password).isascii():
        relay.login(username, password)
        return
    # AUTH PLAIN is UTF-8, but smtplib sends only ASCII.
    code, answer = relay.docmd("AUTH PLAIN", base64.b64encode(f"\0{username}\0{password}".encode()).decode())
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, answer)
