"""This process's gateway."""

import asyncio
import contextlib
import logging

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from accounts import audit
from accounts.scim.reconcile import reconcile_all
from accounts.services.upkeep import review_access
from llmflow.core import config
from llmflow.core.config.reloading import reread
from llmflow.core.config.secrets import SecretError
from llmflow.core.data_dir import claim_data_dir
from llmflow.core.db.connections import keep_sqlite_readable
from llmflow.core.db.faults import full_disk
from llmflow.core.db.migrations import missing_migrations
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.gateway import Gateway

logger = logging.getLogger(__name__)

RECONCILE_SECONDS = 300
# A database from before fingerprints has its whole audit log verified, once.
CLAIM_SECONDS = 600
DISK_SECONDS = 5

running: Gateway | None = None
_starting = asyncio.Lock()
_until_stopped = contextlib.ExitStack()


class NotReady(Exception):
    pass


async def start() -> Gateway:
    global running
    async with _starting:
        if running is None:
            _require_sole_use()
            await _require_database()
            gateway = Gateway(config.current(), settings.DATA_DIR)
            try:
                await gateway.start()
            except config.ConfigError as error:
                # Only in the log, since another ASGI server shows the reason to any client.
                for problem in str(error).splitlines():
                    logger.error("not started: %s", problem)
                raise NotReady("the configuration does not fit the database; the log says why") from None
            await _reconcile_roles()
            if idle := await run_query(keep_sqlite_readable):
                _until_stopped.callback(idle.close)
            gateway.jobs.start(Job("watch-disk", _watch_disk, DISK_SECONDS))
            running = gateway
        return running


def _require_sole_use() -> None:
    """Another ASGI server may start several processes, which only Redis can keep in step."""
    try:
        if not config.current().redis:
            claim_data_dir(settings.DATA_DIR)
    except ImproperlyConfigured as error:
        raise NotReady("another process is using its data_dir; several need Redis") from error


async def _require_database() -> None:
    if missing := await run_query(missing_migrations):
        raise NotReady(f"the database lacks migration {missing[0]}; run `llmflow migrate`")
    try:
        await run_query(audit.claim_key, deadline=CLAIM_SECONDS)
    except SecretError as error:
        # Any client may read the refusal, and this one names the machine's files.
        raise NotReady("it lacks the database's secret key; `llmflow doctor` says what to do") from error


async def _watch_disk() -> None:
    """The spool refuses requests before any write fails, so the log would not say why."""
    if gateway().problem() and (cause := await asyncio.to_thread(full_disk, settings.DATA_DIR)):
        raise DatabaseUnavailable(cause)


async def reload() -> None:
    """Takes up the file and its secrets again. If anything is wrong with them, nothing changes."""
    try:
        fresh, postponed = await asyncio.to_thread(reread, config.current())
        await gateway().reload(fresh)
    except (config.ConfigError, SecretError, DatabaseUnavailable) as error:
        for problem in str(error).splitlines():
            logger.error("not reloaded: %s", problem)
        return
    await _reconcile_roles()
    if postponed:
        logger.warning("changes to these need a restart: %s", ", ".join(postponed))
    logger.info("reloaded %s", fresh.path)


async def _reconcile_roles() -> None:
    """Follows a change to the blocks that give roles, and repairs a change that was cut short."""
    try:
        await run_query(reconcile_all, config.current(), deadline=RECONCILE_SECONDS)
        await run_query(review_access, deadline=RECONCILE_SECONDS)
    except DatabaseUnavailable as error:
        logger.error("provisioned roles may be out of date until the next reload: %s", error)


def stop_admitting() -> None:
    if running:
        running.stop_admitting()


def is_busy() -> bool:
    """Whether requests are running that have no connection."""
    return running is not None and running.batches.is_busy


async def stop() -> None:
    global running
    if running:
        await running.stop()
        running = None
        _until_stopped.close()


def gateway() -> Gateway:
    """For Django's views. Its state belongs to the event loop, so read it from async code only."""
    if running is None:
        raise RuntimeError("the gateway runs only inside the ASGI application")
    return running
