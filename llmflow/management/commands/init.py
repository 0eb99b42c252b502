import asyncio
import contextlib
from pathlib import Path
from typing import Any

from django.core.management import CommandError, CommandParser

from llmflow.core import config
from llmflow.core.config import values
from llmflow.core.config.options import option
from llmflow.core.config.schema import Limits
from llmflow.core.config.secret_references import FileReference
from llmflow.core.config.secrets import read_token
from llmflow.management import base
from llmflow.setup import first_config
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts, identify

TIMEOUT_SECONDS = 10


class Command(base.Command):
    help = "Write a working configuration and its secrets. Nothing that exists is overwritten."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--upstream",
            type=option(values.engine_url),
            metavar="URL",
            help="the engine to send requests to",
        )
        parser.add_argument(
            "--key-file", "--upstream-key-file", type=Path, metavar="FILE", help="its API key"
        )
        parser.add_argument(
            "--listen",
            type=option(values.address),
            default=first_config.DEFAULT_LISTEN,
            metavar="HOST:PORT",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        self.initialise(config.config_path(), options)
        self.tell("Next: read it through, then run `serve`.")

    def initialise(self, path: Path, options: dict[str, Any]) -> None:
        if path.exists():
            raise CommandError(f"{path} exists already; edit it, or name another file with -c")
        key_file = options["key_file"] and options["key_file"].absolute()
        if key_file and not options["upstream"]:
            raise CommandError("--key-file needs --upstream")
        facts = self._probe(options["upstream"], key_file) if options["upstream"] else None
        try:
            first_config.write_installation(path, first_config.render(options["listen"], facts, key_file))
        except OSError as error:
            raise CommandError(f"cannot write {error.filename or path}: {error.strerror}") from None
        self.tell(f"Wrote {path}. The master key is in {path.parent / first_config.MASTER_KEY_FILE}.")

    def _probe(self, url: str, key_file: Path | None) -> ServerFacts:
        key = read_token(FileReference(key_file), config.current()) if key_file else None
        if (facts := asyncio.run(_identify(url, key))).problem:
            raise CommandError(f"{facts.problem} (see --upstream and --key-file)")
        names = ", ".join(first_config.model_names(facts))
        self.tell(f"Found {names} at {url} ({facts.engine or 'an unknown engine'}).")
        if facts.slots is None:
            self.tell("It does not publish its slots: check max_active and capacity against --max-num-seqs.")
        return facts


async def _identify(url: str, key: str | None) -> ServerFacts:
    with contextlib.closing(EngineClient(url, Limits())) as client:
        return await identify(client, key, TIMEOUT_SECONDS)
