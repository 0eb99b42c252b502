"""Raises the alerts that are due, and sends those in the outbox."""

import logging
import time

from budgets.alerts import channels, outbox
from budgets.models import Alert
from budgets.periods import DAY, as_datetime
from llmflow.core import config
from llmflow.core.config import Config
from llmflow.core.db.queries import run_query
from llmflow.core.jobs import Job

logger = logging.getLogger(__name__)

# How long the last records of a day may take to be stored, and this job to be held up by a channel.
LATE_SECONDS = 60

_SENDERS = {Alert.Channel.WEBHOOK: channels.post, Alert.Channel.SMTP: channels.mail}


def job() -> Job:
    return Job("send-alerts", lambda: deliver(config.current()), config.current().budget_refresh)


async def deliver(active: Config) -> None:
    targets = {Alert.Channel.WEBHOOK: active.alerts.webhook_url, Alert.Channel.SMTP: active.alerts.smtp}
    if configured := [channel for channel, target in targets.items() if target]:
        now = time.time()
        # Every period ends at midnight, and a limit may have been crossed since the last run before it.
        if now % DAY < active.budget_refresh + LATE_SECONDS:
            await run_query(outbox.raise_alerts, configured, as_datetime(now // DAY * DAY - 0.001))
        await run_query(outbox.raise_alerts, configured)
        for channel in configured:
            await _empty(channel, active)


async def _empty(channel: Alert.Channel, active: Config) -> None:
    """Stops at the first failure, so that a channel that is down delays the other by one timeout only."""
    while alert := await run_query(outbox.claim, channel):
        try:
            await _SENDERS[channel](alert.content, active)
        except channels.Undelivered as error:
            logger.warning("attempt %d to send %s failed: %s", alert.attempts, alert, error)
            await run_query(outbox.mark_failed, alert, str(error))
            return
        await run_query(outbox.mark_sent, alert)
