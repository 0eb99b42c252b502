import socket
from typing import Any

from django.core.management import CommandError, call_command
from django.db import connections

from llmflow import config
from llmflow.config.problems import ConfigError
from llmflow.config.secrets import secret_problems
from llmflow.config.values import Address
from llmflow.management import base

BACKLOG = 2048


class Command(base.Command):
    help = "Apply migrations, then run the gateway until SIGTERM or Ctrl-C."

    def handle(self, *args: Any, **options: Any) -> None:
        # Importing Daphne installs its event loop, which no other command should pay for.
        from llmflow import server
        from llmflow.asgi import application
        from proxy import runtime

        active = config.current()
        if problems := list(secret_problems(active)):
            raise ConfigError(active.path, problems)
        listener = self._listen(active.listen)
        call_command("migrate", verbosity=0, skip_checks=True)
        connections.close_all()
        server.run(application, listener, on_start=runtime.start, on_stop=runtime.stop)

    def _listen(self, address: Address) -> socket.socket:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            return socket.create_server(address, family=family, backlog=BACKLOG)
        except OSError as error:
            raise CommandError(f"cannot listen on {address}: {error.strerror}") from None
