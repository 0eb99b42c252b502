from argparse import ArgumentTypeError
from dataclasses import replace
from pathlib import Path
from typing import Any

from django.core.management import CommandError, CommandParser

from fairshare.settings import Settings
from fairshare.simulation.chart import chart
from fairshare.simulation.scenario import Load, Policy, Result, Scenario
from fairshare.simulation.simulator import simulate
from fairshare.simulation.table import table
from llmflow.core import config
from llmflow.core.config.schema import Config, Pool, Upstream
from llmflow.core.config.schema.cluster import MAX_SLOTS
from llmflow.management import base
from proxy.engines.catalogue import Catalogue, ServerEntry
from proxy.scheduling.queue import settings_of

MAX_SECONDS = 86_400
MAX_CLIENTS = 100_000
CLIENTS_PER_SLOT = 4
LOAD_NUMBERS = {
    "start": "start",
    "stop": "stop",
    "n": "slots",
    "prompt": "prompt_tokens",
    "answer": "answer_tokens",
}
LOAD_NAMES = ("team", "person", "model")
LOAD_FLAGS = {"batch": {"batch": True}, "unpausable": {"resumable": False}}
MAX_TOKENS = 1_000_000


class Command(base.Command):
    help = "Try a pool's shares and settings on simulated engines, beside two controls. Contacts nothing."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--pool", help="default: the first in the file")
        parser.add_argument(
            "--load",
            action="append",
            type=_load,
            metavar="ORG=CLIENTS[,OPTION...]",
            help="may be repeated; options: team=, person=, model=, start=S, stop=S, n=N, prompt=TOKENS, "
            "answer=TOKENS, batch, unpausable; default: the largest owner floods, "
            "the others join it, then it leaves",
        )
        parser.add_argument(
            "--joined",
            action="append",
            default=[],
            type=_joined,
            metavar="MODEL=SLOTS",
            help="a server that has joined this model; may be repeated; they are named joined-1 and so on",
        )
        parser.add_argument("--streams", action="store_true", help="the clients stream their answers")
        for option, verb in (("--drain", "begins to drain"), ("--kill", "dies")):
            parser.add_argument(
                option,
                action="append",
                default=[],
                type=_departure,
                metavar="URL@S",
                help=f"the server with this base_url {verb} at this second; may be repeated",
            )
        parser.add_argument(
            "--ignore-priorities",
            action="store_true",
            help="every server has fixed slots, and fills them in order of arrival",
        )
        parser.add_argument("--seconds", type=int, default=600, help="simulated time; default: 600")
        parser.add_argument("--seed", type=int, default=1)
        parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the shares over time")

    def handle(self, *args: Any, **options: Any) -> None:
        scenario = _scenario(config.load(config.config_path()), options)
        results = [self._simulate(scenario, policy) for policy in Policy]
        self.stdout.write(table(scenario, results))
        if path := options["svg"]:
            try:
                path.write_text(chart(scenario, results), encoding="utf-8")
            except OSError as error:
                raise CommandError(f"cannot write {path}: {error.strerror}") from None

    def _simulate(self, scenario: Scenario, policy: Policy) -> Result:
        def progress(second: int) -> None:
            if self.stderr.isatty():
                self.stderr.write(f"{second / scenario.seconds:.0%}\r", style_func=str, ending="")

        self.tell(f"Simulating {scenario.seconds} s with {policy}.")
        return simulate(scenario, policy, progress)


def _load(text: str) -> tuple[Load, str]:
    """The load, and the name of its model if it has one."""
    (org, clients), *extras = (map(str.strip, part.partition("=")[::2]) for part in text.split(","))
    fields: dict[str, Any] = {}
    try:
        for name, value in extras:
            if name in LOAD_NAMES and value:
                fields[name] = value
            elif name in LOAD_FLAGS and not value:
                fields |= LOAD_FLAGS[name]
            else:
                fields[LOAD_NUMBERS[name]] = int(value)
        model = fields.pop("model", "")
        load = Load(org, int(clients), **fields)
    except (KeyError, ValueError):
        raise ArgumentTypeError(f'"{text}" is not like north=64,team=vision,start=60,n=8,batch') from None
    if not all(1 <= tokens <= MAX_TOKENS for tokens in (load.prompt_tokens, load.answer_tokens)):
        raise ArgumentTypeError(f"prompt and answer must be from 1 to {MAX_TOKENS} tokens")
    if min(load.clients, load.slots) < 1 or load.clients * load.slots > MAX_CLIENTS:
        raise ArgumentTypeError(f"clients and n must be at least 1, and their product at most {MAX_CLIENTS}")
    if not 0 <= load.start < load.stop:
        raise ArgumentTypeError("start must be 0 or more, and before stop")
    return load, model


def _joined(text: str) -> tuple[str, int]:
    model, _, slots = text.rpartition("=")
    if not (model and slots.isdecimal() and 1 <= int(slots) <= MAX_SLOTS):
        raise ArgumentTypeError(f'"{text}" is not like llama=64')
    return model, int(slots)


def _departure(text: str) -> tuple[str, int]:
    url, _, second = text.rpartition("@")
    if not (url and second.isdecimal()):
        raise ArgumentTypeError(f'"{text}" is not like http://gpu1.example:8000@120')
    return url.rstrip("/"), int(second)


def _scenario(file: Config, options: dict[str, Any]) -> Scenario:
    catalogue = Catalogue.of(file)
    name, seconds = options["pool"] or next(iter(catalogue.pools), ""), options["seconds"]
    if name not in catalogue.pools:
        raise CommandError(f'no pool "{name}"; the file has: {", ".join(catalogue.pools) or "none"}')
    if not 3 <= seconds <= MAX_SECONDS:
        raise CommandError(f"--seconds must be from 3 to {MAX_SECONDS}")
    servers = _servers(catalogue, name, options["joined"])
    settings = _settings(catalogue.pools[name], servers, file)
    loads = [
        replace(load, servers=_servers_of(model, name, servers)) for load, model in options["load"] or []
    ]
    loads = loads or _default_loads(file, settings.capacity, seconds)
    urls = [server.base_url for server in servers]
    for url, _ in options["drain"] + options["kill"]:
        if url not in urls:
            raise CommandError(f'no server "{url}" in pool "{name}", which has: {", ".join(urls)}')
    for load in loads:
        if load.org not in file.orgs:
            message = f'org "{load.org}" is not in the file; to try a guest, add it with share = 0'
            raise CommandError(message)
        if load.team and load.team not in file.orgs[load.org].teams:
            raise CommandError(f'org "{load.org}" has no team "{load.team}" in the file')
        if load.start >= seconds:
            raise CommandError(f'the load of "{load.org}" starts after the run ends; raise --seconds')
    return Scenario(
        settings=settings,
        loads=[replace(load, streams=options["streams"]) for load in loads],
        llamacpp=[server.base_url for server in servers if server.engine == "llamacpp"],
        opaque=urls if options["ignore_priorities"] else (),
        drains=dict(options["drain"]),
        dies=dict(options["kill"]),
        seconds=seconds,
        seed=options["seed"],
    )


def _servers(catalogue: Catalogue, pool: str, joined: list[tuple[str, int]]) -> list[ServerEntry]:
    if not (models := {model.name: model for model in catalogue.models.values() if model.pool == pool}):
        raise CommandError(f'no model uses pool "{pool}", so it has no servers')
    servers = catalogue.servers_in(pool)
    for number, (name, slots) in enumerate(joined, start=1):
        if not ((model := models.get(name)) and model.join):
            raise CommandError(f'no model "{name}" with a join block in pool "{pool}"')
        upstream = Upstream(name=f"joined-{number}", base_url=f"joined-{number}")
        servers.append(ServerEntry(upstream.base_url, pool, model.engine, slots, None, ((model, upstream),)))
    if not servers:
        raise CommandError(f'the servers of pool "{pool}" all join; give each as --joined MODEL=SLOTS')
    return servers


def _settings(pool: Pool, servers: list[ServerEntry], file: Config) -> Settings:
    settings = settings_of(pool, servers, file)
    if pool.capacity:
        return settings
    slots = {server.base_url: server.max_active for server in servers if server.max_active}
    for url in settings.servers.keys() - slots.keys():
        raise CommandError(
            f'pool "{pool.name}" sets no capacity, so {url} needs a max_active to be simulated'
        )
    return settings.following(slots, in_service=slots)


def _servers_of(model: str, pool: str, servers: list[ServerEntry]) -> tuple[str, ...]:
    urls = tuple(server.base_url for server in servers if any(use.name == model for use, _ in server.uses))
    if model and not urls:
        raise CommandError(f'no model "{model}" in pool "{pool}" has a server')
    return urls


def _default_loads(file: Config, capacity: int, seconds: int) -> list[Load]:
    if not file.orgs:
        raise CommandError("the file has no org block, so there are no shares to simulate")
    largest, *others = sorted(file.orgs, key=lambda org: -file.orgs[org].share)
    clients = min(CLIENTS_PER_SLOT * capacity, MAX_CLIENTS // len(file.orgs))
    first = Load(largest, clients, stop=seconds * 5 // 6 if others else seconds)
    return [first, *(Load(org, clients, start=seconds // 6) for org in others)]
