"""Sends e-mail through the relay that the configuration names."""

import base64
import contextlib
import logging
import smtplib
import ssl
from collections.abc import Iterator
from email import policy
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import formatdate

from llmflow.core.config import Config
from llmflow.core.config.schema.dependencies import Smtp
from llmflow.core.config.secrets import SecretError, read_secret
from llmflow.core.config.values import is_loopback, mailbox_of
from llmflow.core.outbound import trust_in

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
IMPLICIT_TLS_PORT = 465


class MailNotSent(Exception):
    """Its text names the cause, and never holds the password."""


class Undeliverable(MailNotSent):
    """The relay works, and will never take a message for these recipients."""


def send_mail(smtp: Smtp, config: Config, subject: str, body: str, message_id: str) -> None:
    """Blocks until the relay has the message. Give a retry the same ID, so that a copy can be recognised."""
    message = EmailMessage(policy.SMTP.clone(cte_type="7bit"))
    message["From"], message["To"] = _mailbox(smtp.sender), [_mailbox(each) for each in smtp.to]
    message["Subject"] = f"[llmflow] {subject}"
    message["Date"], message["Message-ID"] = formatdate(usegmt=True), f"<{message_id}@llmflow>"
    message.set_content(body)
    with _connected(smtp, config) as relay:
        try:
            refused = relay.send_message(message)
        except smtplib.SMTPNotSupportedError:
            raise Undeliverable("the mail relay takes no address beyond ASCII (SMTPUTF8)") from None
    if refused:
        # Sending it again would give the others a copy each time.
        logger.error("%s, so only the others got: %s", _refusals(refused), subject)


def try_relay(smtp: Smtp, config: Config) -> None:
    """Goes as far as the recipients, and sends nothing."""
    with _connected(smtp, config) as relay:
        code, answer = relay.mail(_mailbox(smtp.sender).addr_spec)
        if code >= 400:
            raise MailNotSent(_refusals({smtp.sender: (code, answer)}))
        answers = {each: relay.rcpt(_mailbox(each).addr_spec) for each in smtp.to}
        if refused := {each: answer for each, answer in answers.items() if answer[0] >= 400}:
            raise MailNotSent(_refusals(refused))


@contextlib.contextmanager
def _connected(smtp: Smtp, config: Config) -> Iterator[smtplib.SMTP]:
    is_implicit = smtp.tls == "implicit" or (smtp.tls == "auto" and smtp.server.port == IMPLICIT_TLS_PORT)
    relay: smtplib.SMTP | None = None
    try:
        trust = _trust(smtp)
        if is_implicit:
            relay = smtplib.SMTP_SSL(*smtp.server, timeout=TIMEOUT_SECONDS, context=trust)
        else:
            relay = smtplib.SMTP(*smtp.server, timeout=TIMEOUT_SECONDS)
        relay.ehlo_or_helo_if_needed()
        if not is_implicit:
            _start_tls(relay, smtp, trust)
        if smtp.username and smtp.password_file:
            _log_in(relay, smtp.username, read_secret(smtp.password_file, config))
        yield relay
    except smtplib.SMTPRecipientsRefused as error:
        is_final = all(code >= 500 for code, _ in error.recipients.values())
        raise (Undeliverable if is_final else MailNotSent)(_refusals(error.recipients)) from None
    except ssl.SSLCertVerificationError as error:
        problem = f"the mail relay's certificate is not trusted ({error.verify_message}); see ca_file"
        raise MailNotSent(problem) from None
    except (OSError, SecretError, ValueError) as error:
        raise MailNotSent(f"the mail relay did not take it: {error}") from None
    finally:
        if relay:
            # A failed QUIT is no failed delivery, and reporting one would have the message sent twice.
            with contextlib.suppress(OSError), contextlib.closing(relay):
                relay.quit()


def _mailbox(written: str) -> Address:
    try:
        return mailbox_of(written)
    except ValueError as error:
        raise Undeliverable(f"{written} {error}") from None


def _refusals(answers: dict[str, tuple[int, bytes]]) -> str:
    reasons = (
        f"{each} ({code} {said.decode(errors='replace'):.200})" for each, (code, said) in answers.items()
    )
    return f"the mail relay refuses {', '.join(reasons)}"


def _trust(smtp: Smtp) -> ssl.SSLContext:
    if smtp.ca_file or not is_loopback(smtp.server.host):
        return trust_in(smtp.ca_file)
    # Postfix comes with a self-signed certificate, and on loopback nobody can stand in between.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    return unverified


def _start_tls(relay: smtplib.SMTP, smtp: Smtp, trust: ssl.SSLContext) -> None:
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
