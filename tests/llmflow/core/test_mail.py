import email
import email.policy
import ssl

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from llmflow.core import mail
from llmflow.core.config import loads
from llmflow.core.config.secret_checks import secret_problems
from llmflow.doctor.dependencies import check_mail
from tests.support.certificates import self_signed
from tests.support.configuration import BASE
from tests.support.processes import free_port


class Relay:
    def __init__(self, folder, unknown=()):
        self.unknown = unknown
        self.folder, self.received, self.passwords = folder, [], []

    async def handle_DATA(self, server, session, envelope):
        self.received.append((bool(server.transport.get_extra_info("ssl_object")), envelope.content))
        return "250 OK"

    def log_in(self, server, session, envelope, mechanism, login):
        self.passwords.append(login.password)
        return AuthResult(success=True)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.unknown:
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    def send(self, setting="", port=None, word="the-password", **options):
        port = port or free_port()
        (password := self.folder / "password").write_text(word, encoding="utf-8")
        config = loads(f"""{BASE}alerts {{
          smtp {{
            server = "localhost:{port}"
            from = "llmflow@lab.example"
            to = ["a@lab.example", "b@lab.example"]
            username = "llmflow"
            password_file = "{password}"
            {setting}
          }}
        }}""")
        server = Controller(
            self, "127.0.0.1", port, authenticator=self.log_in, auth_require_tls=False, **options
        )
        server.start()
        try:
            self.findings = [str(finding) for finding in check_mail(config)]
            self.passwords.clear()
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


@pytest.fixture
def serving(tmp_path):
    """A relay's own certificate, which is in `pem`."""
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(self_signed(tmp_path / "pem"))
    return serving


@pytest.fixture
def far_away(monkeypatch):
    monkeypatch.setattr(mail, "is_loopback", lambda host: False)


def test_a_loopback_relay_may_have_any_certificate_unless_ca_file_is_set(tmp_path, serving):
    (relay := Relay(tmp_path)).send(tls_context=serving)
    assert ([encrypted for encrypted, _ in relay.received], relay.findings[0][:2]) == ([True], "ok")
    with pytest.raises(mail.MailNotSent, match="not trusted"):
        relay.send(f'ca_file = "{self_signed(tmp_path / "other")}"', tls_context=serving)


@pytest.mark.parametrize(("tls", "option"), [("auto", "tls_context"), ("implicit", "ssl_context")])
def test_another_relay_needs_a_trusted_certificate(tmp_path, serving, far_away, tls, option):
    with pytest.raises(mail.MailNotSent, match="not trusted"):
        (relay := Relay(tmp_path)).send(f'tls = "{tls}"', **{option: serving})
    assert (relay.passwords, relay.findings[0][:6]) == ([], "FAILED")
    relay.send(f'tls = "{tls}"\nca_file = "{tmp_path / "pem"}"', **{option: serving})
    assert ([encrypted for encrypted, _ in relay.received], relay.passwords) == ([True], [b"the-password"])


def test_the_port_for_implicit_tls_needs_no_setting(tmp_path, serving, monkeypatch):
    assert mail.IMPLICIT_TLS_PORT == 465
    monkeypatch.setattr(mail, "IMPLICIT_TLS_PORT", port := free_port())
    (relay := Relay(tmp_path)).send(port=port, ssl_context=serving)
    assert [encrypted for encrypted, _ in relay.received] == [True]


def test_tls_that_is_asked_for_is_never_left_out(tmp_path):
    for setting in ('tls = "starttls"', f'ca_file = "{self_signed(tmp_path / "pem")}"'):
        with pytest.raises(mail.MailNotSent, match="no STARTTLS"):
            Relay(tmp_path).send(setting)


def test_a_password_may_be_in_any_script(tmp_path):
    (relay := Relay(tmp_path)).send(word="mot de passé")
    assert (relay.passwords, len(relay.received)) == (["mot de passé".encode()], 1)


def test_check_config_names_a_ca_file_that_holds_no_certificate(configure):
    smtp = 'server = "b.example:465"\nfrom = "a@b.example"\nto = "a@b.example"\nca_file = "master.key"'
    (problem,) = secret_problems(config := configure(f"alerts {{\nsmtp {{\n{smtp}\n}}\n}}"))
    assert "holds no certificate" in problem.describe(config.path)


def test_a_password_is_not_sent_in_clear_beyond_loopback(tmp_path, far_away):
    with pytest.raises(mail.MailNotSent, match="no STARTTLS"):
        (relay := Relay(tmp_path)).send()
    assert (relay.received, relay.passwords) == ([], [])


def test_a_garbled_goodbye_is_no_failure(tmp_path):
    class GarblingRelay(Relay):
        async def handle_QUIT(self, server, session, envelope):
            return "221 " + "x" * 10_000

    (relay := GarblingRelay(tmp_path)).send()
    assert len(relay.received) == 1


def test_a_refused_recipient_is_reported_and_the_others_get_the_message_once(tmp_path, caplog):
    (relay := Relay(tmp_path, unknown=["a@lab.example"])).send()
    assert len(relay.received) == 1
    for report in (caplog.text, relay.findings[0]):
        assert "refuses a@lab.example (550 No such user)" in report
    assert relay.findings[0].startswith("FAILED")


def test_a_message_that_nobody_may_get_is_not_sent(tmp_path):
    with pytest.raises(mail.MailNotSent, match=r"refuses a@lab.example .*, b@lab.example"):
        Relay(tmp_path, unknown=["a@lab.example", "b@lab.example"]).send()
