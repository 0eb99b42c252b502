import asyncio
import shlex
import signal
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path
from typing import Any

import httpx
import orjson
from django.conf import settings
from django.core.management import CommandError

from llmflow.core import config
from llmflow.core.config import Config
from llmflow.core.config.secrets import read_secret
from llmflow.core.config.values import Address
from llmflow.management.commands import init
from llmflow.setup import first_config, simulated
from proxy.engines.catalogue import Catalogue
from proxy.engines.facts import ServerFacts

# In a folder of its own, so that a later `init` or `serve` never picks up the simulated configuration.
SIMULATED_CONFIG = Path(".run", "gateway.hcl")
# High, so that a few requests show in the console and can spend a budget.
SIMULATED_PRICES = first_config.Prices(input=100, cached=10, output=1000)


class Command(init.Command):
    help = "Run `init` if needed, serve, and print a key to try. With no engine, simulate one."

    def handle(self, *args: Any, **options: Any) -> None:
        if (path := config.config_path()).exists() or options["upstream"]:
            asyncio.run(self._serve(self._real_installation(path, options)))
        else:
            asyncio.run(self._serve_simulated(path.parent / SIMULATED_CONFIG, options))

    async def _serve_simulated(self, path: Path, options: dict[str, Any]) -> None:
        engine = await self._simulate(path, options["listen"])
        self.tell("No engine was named, so a SIMULATED one is answering. It runs no model.")
        self.tell(f"Its prices are made up. Other commands, such as `login-link`, need -c {path}")
        try:
            await self._serve(config.load(path))
        finally:
            engine.close()

    def _real_installation(self, path: Path, options: dict[str, Any]) -> Config:
        if not path.exists():
            self.initialise(path, options)
        loaded = config.load(path)
        if options["upstream"] and options["upstream"] not in Catalogue.of(loaded).servers:
            raise CommandError(
                f"{path} does not name {options['upstream']}; add it there, or remove the file"
            )
        return loaded

    async def _simulate(self, path: Path, listen: Address) -> asyncio.Server:
        """Starts the simulated engine on the port that `path` names, or writes `path` to name it."""
        port = httpx.URL(next(iter(Catalogue.of(config.load(path)).servers))).port if path.exists() else 0
        try:
            engine = await simulated.start(port or 0)
        except OSError as error:
            raise CommandError(f"{error.strerror}; is another quickstart running?") from None
        if not path.exists():
            url = f"http://127.0.0.1:{engine.sockets[0].getsockname()[1]}"
            facts = ServerFacts(
                base_url=url, engine="vllm", models={simulated.MODEL: simulated.CONTEXT_LENGTH}, slots=4
            )
            first_config.write_installation(path, first_config.render(listen, facts, None, SIMULATED_PRICES))
        return engine

    async def _serve(self, loaded: Config) -> None:
        # Without a new session, a Ctrl-C would reach the gateway twice: from the terminal, and from here.
        spawning = asyncio.create_task(self._spawn("serve", loaded, stderr=PIPE, start_new_session=True))
        # The handlers are set before that task runs, so that no signal leaves the gateway running alone.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, spawning.add_done_callback, _terminate)
        server = await spawning
        try:
            async for line in server.stderr:
                self.tell(line.decode().rstrip())
                if url := line.decode().partition("listening on ")[2].strip(' \n"}'):
                    await self._print_how_to_connect(loaded, url.replace("0.0.0.0", "127.0.0.1"))
        except BaseException:
            _terminate(spawning)
            raise
        finally:
            await server.wait()
        if server.returncode:
            raise CommandError("the gateway stopped with an error")

    async def _spawn(self, command: str, loaded: Config, **options: Any) -> Any:
        arguments = ["-m", "llmflow", command, "-c", str(loaded.path.absolute())]
        return await asyncio.create_subprocess_exec(
            sys.executable, *arguments, cwd=settings.BASE_DIR, **options
        )

    async def _print_how_to_connect(self, loaded: Config, url: str) -> None:
        team = next((team for org in loaded.orgs.values() for team in org.teams), None)
        models = Catalogue.of(loaded).models
        if not (team and models and loaded.master_key_file):
            self.tell(f"To get a key here, {loaded.path} needs a team, a model and master_key_file.")
            return
        key = await _create_key(url, read_secret(loaded.master_key_file, loaded), team)
        body = {
            "model": next(iter(models)),
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": 50,
        }
        curl = ["curl", f"{url}/v1/chat/completions", "-H", f"Authorization: Bearer {key}"]
        curl += ["-H", "Content-Type: application/json", "-d", orjson.dumps(body).decode()]
        login_link = await self._spawn("login-link", loaded, stdout=PIPE)
        link = (await login_link.communicate())[0].decode().strip() or f"{url}/console/"
        self.stdout.write(
            f"\nConsole:  {link}\nBase URL: {url}/v1\nAPI key:  {key}\n\n{shlex.join(curl)}\n\n"
        )
        self.stdout.flush()


def _terminate(spawned: asyncio.Task[Process]) -> None:
    if (process := spawned.result()).returncode is None:
        process.terminate()


async def _create_key(url: str, master_key: str, team: str) -> str:
    headers = {"authorization": f"Bearer {master_key}"}
    async with httpx.AsyncClient(trust_env=False, headers=headers, timeout=60) as client:
        response = await client.post(f"{url}/admin/keys", json={"team": team, "name": "quickstart"})
    if response.is_error:
        raise CommandError(f"cannot create a key: {response.json()['error']['message']}")
    return str(response.json()["key"])
