import argparse
import logging
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from accounts import audit
from llmflow.core import config, secret_key
from llmflow.core.config.problems import ConfigError
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.config.values import Address
from llmflow.core.data_dir import claim_data_dir
from llmflow.core.db.queries import DatabaseUnavailable
from llmflow.management import base
from llmflow.server import supervisor, systemd
from llmflow.server.open_files import allow_many_sockets
from llmflow.server.startup import prepare_database

logger = logging.getLogger("llmflow.server")

BACKLOG = 2048


class Command(base.Command):
    help = "Apply migrations, then run the gateway. SIGHUP reloads the file; SIGTERM drains and stops."

    def add_arguments(self, parser: CommandParser) -> None:
        # Set by the supervisor when it starts a worker: the file descriptor of the listening socket.
        parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["worker"] is not None:
            self._serve(
                socket.socket(fileno=options["worker"]), supervisor.report_to_supervisor, is_worker=True
            )
            return
        active = config.current()
        if active.secret_key_file and not secret_key.current().value:
            # Its refusal says how to get the key back, which "cannot read" below would not.
            audit.check_key()
        if problems := list(secret_problems(active)):
            raise ConfigError(active.path, problems)
        if active.redis:
            # A gateway without Redis should not pay for loading its library.
            from proxy.redis.client import wait_for_older_replicas

            wait_for_older_replicas(active)
        allow_many_sockets()
        listener = self._listen(active.listen)
        claim_data_dir(settings.DATA_DIR)
        prepare_database()
        ready = partial(_report_ready, Address(*listener.getsockname()[:2]))
        if active.workers > 1:
            supervisor.supervise(listener, active.workers, ready)
        else:
            self._serve(listener, ready)

    def _listen(self, address: Address) -> socket.socket:
        is_ipv6 = ":" in address.host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        try:
            return socket.create_server(
                address,
                family=family,
                backlog=BACKLOG,
                dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
            )
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise CommandError(f"cannot listen on {address}: {cause}; see `listen`") from None

    def _serve(
        self, listener: socket.socket, ready: Callable[[], object], *, is_worker: bool = False
    ) -> None:
        # Importing Daphne installs its event loop, which no other command should pay for.
        from llmflow.asgi import application
        from llmflow.server import daemon
        from proxy import runtime

        reload = partial(supervisor.reload_worker, runtime.reload) if is_worker else runtime.reload
        hooks = daemon.Hooks(
            runtime.start, ready, reload, runtime.stop, runtime.stop_admitting, runtime.is_busy
        )
        try:
            daemon.run(application, listener, hooks)
        except (DatabaseUnavailable, runtime.NotReady) as error:
            raise CommandError(f"cannot start: {error}") from None


def _report_ready(address: Address) -> None:
    logger.info("listening on http://%s", address)
    systemd.report_ready()
