import asyncio
import email
import email.policy
from datetime import UTC, datetime, timedelta

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from budgets.alerts import delivery, outbox, watch
from budgets.ledger.store import store
from budgets.models import Alert, Budget
from llmflow.core import config
from llmflow.core.db.queries import run_query
from tests.support.clock import eventually
from tests.support.configuration import ENGINE_KEY
from tests.support.engine import answer, error
from tests.support.processes import free_port
from tests.support.usage import put_budget, record


@pytest.fixture
async def alerting(time_machine, start_gateway, engine):
    """A budget past its soft limit, with the recording engine as the webhook."""
    time_machine.move_to(datetime(2027, 3, 10, tzinfo=UTC))
    hook = f'alerts {{\nwebhook_url = "{engine.url}/hook-secret"\nwebhook_token_file = "engine.key"\n}}'
    gateway = await start_gateway(hook, 'budget_refresh = "1h"')
    await put_budget(gateway, 10, soft_limit=8, period="day")
    await spend(8)
    return gateway


async def deliver(active):
    """As a process that has just started."""
    await delivery.deliver(active, watch.Watch())


async def spend(hours):
    await run_query(store, [record(cost=hours * 10**9)])


async def test_each_alert_is_sent_once_a_period_however_many_replicas_try(alerting, engine, time_machine):
    async def events():
        await asyncio.gather(*(deliver(config.current()) for _ in range(3)))
        return [request.body["event"].removeprefix("budget.") for request in engine.received]

    assert await events() == ["soft_limit"]
    await spend(2)
    assert await events() == await events() == ["soft_limit", "exhausted"]
    time_machine.shift(timedelta(days=1))
    await spend(9)
    assert await events() == ["soft_limit", "exhausted", "soft_limit"]
    first = engine.received[0]
    assert (first.body["name"], first.body["spent"]) == ("nlp", 8)
    assert first.headers["authorization"] == f"Bearer {ENGINE_KEY}"


async def test_a_limit_crossed_in_the_last_seconds_of_a_period_raises_its_alert(
    alerting, engine, time_machine
):
    time_machine.move_to(datetime(2027, 3, 10, 23, 59, 55, tzinfo=UTC))
    await deliver(config.current())
    await spend(2)
    for _ in range(2):
        time_machine.shift(10)
        await deliver(config.current())
    alerts = [(request.body["event"], request.body["period_start"][:10]) for request in engine.received]
    assert alerts == [("budget.soft_limit", "2027-03-10"), ("budget.exhausted", "2027-03-10")]


@pytest.mark.parametrize("cause", ["spend", "edit", "expiry", "channel", "another's spend", "midnight"])
async def test_a_look_reads_no_budget_until_something_may_have_crossed_a_limit(
    alerting, time_machine, monkeypatch, cause
):
    read, raise_alerts, watching, channels = [], outbox.raise_alerts, watch.Watch(), ["webhook"]

    def counting(budgets, channels):
        read.extend(budgets)
        raise_alerts(budgets, channels)

    async def exhausted():
        await watching.look(list(channels), 10)
        return await run_query(Alert.objects.filter(event="budget.exhausted", channel=channels[-1]).exists)

    time_machine.move_to(datetime(2027, 3, 10, 23 if cause == "midnight" else 12, 50, tzinfo=UTC))
    if cause == "expiry":
        ends = datetime.now(UTC) + timedelta(minutes=1)
        await run_query(lambda: Budget.objects.update(increase=10**10, increase_expires_at=ends))
        await spend(2)
    assert not await exhausted()
    monkeypatch.setattr(outbox, "raise_alerts", counting)
    assert (await exhausted(), read) == (False, [])
    if cause == "edit":
        await put_budget(alerting, 5, period="day")
    else:
        await spend(2)
    if cause == "spend":
        watching.note_spend({"team:nlp"})
    elif cause == "channel":
        channels.append("smtp")
    time_machine.shift({"expiry": 61, "another's spend": 3601, "midnight": 1200}.get(cause, 1))
    assert await exhausted()


async def test_a_failed_alert_is_retried_with_back_off_under_one_id(alerting, engine, time_machine, caplog):
    engine.reply = error(500)
    for wait, attempts in [(0, 1), (10, 1), (21, 2), (31, 2), (30, 3)]:
        time_machine.shift(wait)
        await deliver(config.current())
        assert len(engine.received) == attempts
    engine.reply = answer()
    for _ in range(2):
        time_machine.shift(3600)
        await deliver(config.current())
    assert (len(engine.received), len({request.body["id"] for request in engine.received})) == (4, 1)
    assert "hook-secret" not in caplog.text


async def test_an_alert_whose_sender_died_is_sent_after_its_lease(alerting, engine, time_machine):
    await watch.Watch().look(["webhook"], 10)
    await run_query(outbox.claim, "webhook")
    for sent in (0, 1):
        await deliver(config.current())
        assert len(engine.received) == sent
        time_machine.shift(outbox.CLAIM_TIMEOUT)


@pytest.mark.filterwarnings("ignore:Session.login_data")
async def test_mail_goes_through_a_relay_by_itself_while_the_webhook_is_down(start_gateway, engine):
    envelopes, port = [], free_port()

    class Inbox:
        async def handle_DATA(self, server, session, envelope):
            envelopes.append((session.authenticated, envelope))
            return "250 OK"

    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=login.password.decode() == ENGINE_KEY, handled=False)

    relay = Controller(Inbox(), "127.0.0.1", port, authenticator=check, auth_require_tls=False)
    relay.start()
    engine.reply = error(500)
    settings = f"""alerts {{
      webhook_url = "{engine.url}/hook"
      smtp {{
        server = "127.0.0.1:{port}"
        from = "llmflow@lab.example"
        to = ["a@lab.example", "b@lab.example"]
        username = "llmflow"
        password_file = "engine.key"
      }}
    }}"""
    try:
        gateway = await start_gateway(settings, 'budget_refresh = "50ms"')
        await put_budget(gateway, 10)
        assert gateway.gateway.ledger.reserve()
        gateway.gateway.ledger.append(record(cost=11 * 10**9))
        await eventually(lambda: len(envelopes) == 2)
    finally:
        relay.stop()
    recipients = sorted((authenticated, *envelope.rcpt_tos) for authenticated, envelope in envelopes)
    assert recipients == [(True, "a@lab.example"), (True, "b@lab.example")]
    message = email.message_from_bytes(envelopes[0][1].content, policy=email.policy.default)
    assert message["Subject"] == "[llmflow] The monthly budget of team nlp is spent"
    assert "11 of 10 GPU-hours this month" in message.get_content()
