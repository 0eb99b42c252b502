"""A real SMTP server, and the outbox emptied into it."""

import contextlib
import email
import email.policy
import re

import pytest
from aiosmtpd.controller import Controller

from accounts import mail
from tests.support.processes import free_port


class Relay:
    def __init__(self):
        self.port, self.received, self.answers = free_port(), [], {}
        self.block = f'alerts {{\nsmtp {{\nserver = "127.0.0.1:{self.port}"\nfrom = "gw@lab.example"\n}}\n}}'

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.answers:
            envelope.rcpt_tos.append(address)
        return self.answers.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.received += [(address, message) for address in envelope.rcpt_tos]
        return "250 OK"

    def subjects(self):
        return sorted((to, mail["Subject"].strip().removeprefix("[llmflow] ")) for to, mail in self.received)

    def links_to(self, address):
        bodies = [message.get_content() for to, message in self.received if to == address]
        return [link for body in bodies for link in re.findall(r"http\S+/(?:invitation|link)/\S+", body)]

    @contextlib.contextmanager
    def running(self):
        (server := Controller(self, "127.0.0.1", self.port)).start()
        try:
            yield self
        finally:
            server.stop()


def send_waiting():
    """What the outbox's job does, in this thread and so inside the test's transaction."""
    while row := mail.claim():
        mail.note_attempt(row, mail.send(row))


@pytest.fixture
def relay(db, configure):
    with Relay().running() as running:
        configure(running.block)
        yield running
