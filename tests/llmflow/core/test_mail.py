import email
import email.policy
import ssl

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from llmflow.core import mail
from llmflow.core.config import loads
from tests.support.certificates import self_signed
from tests.support.configuration import BASE
from tests.support.processes import free_port


class Relay:
    def __init__(self, folder):
        self.folder, self.received, self.passwords = folder, [], []

    async def handle_DATA(self, server, session, envelope):
        self.received.append((bool(session.ssl), envelope.content))
        return "250 OK"

    def log_in(self, server, session, envelope, mechanism, login):
        self.passwords.append(login.password)
        return AuthResult(success=True)

    def send(self, **options):
        port = free_port()
        (password := self.folder / "password").write_text("the-password")
        config = loads(f"""{BASE}alerts {{
          smtp {{
            server = "localhost:{port}"
            from = "llmflow@lab.example"
            to = ["a@lab.example", "b@lab.example"]
            username = "llmflow"
            password_file = "{password}"
          }}
        }}""")
        server = Controller(
            self, "127.0.0.1", port, authenticator=self.log_in, auth_require_tls=False, **options
        )
        server.start()
        try:
            mail.send_mail(config.alerts.smtp, config, "Équipe is spent", "All of it.\n", "alert-1")
        finally:
            server.stop()


def test_a_message_has_its_headers_and_the_id_that_it_was_given(tmp_path):
    (relay := Relay(tmp_path)).send()
    message = email.message_from_bytes(relay.received[0][1], policy=email.policy.default)
    assert [message[name] for name in ("From", "To", "Subject", "Message-ID")] == [
        "llmflow@lab.example",
        "a@lab.example, b@lab.example",
        "[llmflow] Équipe is spent",
        "<alert-1@llmflow>",
    ]


def test_starttls_is_used_when_offered_and_needs_a_trusted_certificate(tmp_path, monkeypatch):
    relay, serving = Relay(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pem := self_signed(tmp_path / "pem"))
    with pytest.raises(mail.MailNotSent, match="CERTIFICATE_VERIFY_FAILED"):
        relay.send(tls_context=serving)
    assert relay.passwords == []
    monkeypatch.setattr(mail, "machine_trust", lambda: ssl.create_default_context(cafile=pem))
    relay.send(tls_context=serving)
    assert ([encrypted for encrypted, _ in relay.received], relay.passwords) == ([True], [b"the-password"])


def test_a_password_is_not_sent_in_clear_beyond_loopback(tmp_path, monkeypatch):
    monkeypatch.setattr(mail, "LOOPBACK", ())
    with pytest.raises(mail.MailNotSent, match="no STARTTLS"):
        (relay := Relay(tmp_path)).send()
    assert (relay.received, relay.passwords) == ([], [])


def test_a_garbled_goodbye_is_no_failure(tmp_path):
    class GarblingRelay(Relay):
        async def handle_QUIT(self, server, session, envelope):
            return "221 " + "x" * 10_000

    (relay := GarblingRelay(tmp_path)).send()
    assert len(relay.received) == 1
