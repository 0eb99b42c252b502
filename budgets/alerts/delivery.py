"""Raises the alerts that are due, and sends those in the outbox."""

import logging

from budgets.alerts import channels, outbox
from budgets.alerts.watch import Watch
from budgets.ledger import Ledger
from budgets.models import Alert
from llmflow.core import config
from llmflow.core.config import Config
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

logger = logging.getLogger(__name__)


def job(ledger: Ledger) -> Job:
    watch = Watch()
    ledger.on_spend.append(watch.note_spend)
    return Job("send-alerts", lambda: deliver(config.current(), watch), config.current().budget_refresh)


async def deliver(active: Config, watch: Watch) -> None:
    targets = {Alert.Channel.WEBHOOK: active.alerts.webhook_url, Alert.Channel.SMTP: active.alerts.smtp}
    configured = [channel for channel, target in targets.items() if target]
    await watch.look(configured, active.budget_refresh)
    for channel in configured:
        await _empty(channel, active)


async def _empty(channel: Alert.Channel, active: Config) -> None:
    """Stops at the first failure, so that a channel that is down delays the other by one timeout only."""
    while alert := await run_query(outbox.claim, channel):
        try:
            if channel == Alert.Channel.WEBHOOK:
                await channels.post(alert.content, active)
            else:
                await run_query(channels.mail, alert, active)
        except channels.Undelivered as error:
            logger.warning("attempt %d to send %s failed: %s", alert.attempts, alert, error)
            await run_query(outbox.mark_failed, alert, str(error))
            return
        await run_query(outbox.mark_sent, alert)
