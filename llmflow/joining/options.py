"""The command's options."""

import re
import socket
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from llmflow.core.config import values
from llmflow.core.config.options import option
from llmflow.core.config.schema.cluster import MAX_SLOTS

HELP = "Join an engine to a gateway, and drain it before its job ends. Needs no configuration."
MAX_NAME_LENGTH = 64

_MAX_NUM_SEQS = re.compile(r"(?:^| )--max[-_]num[-_]seqs[= ](\d{1,6})(?= |$)")


@dataclass(frozen=True, kw_only=True)
class Options:
    gateway: str
    model: str
    token_file: Path
    url: str
    name: str
    max_active: int | None
    health_path: str
    # In seconds.
    lease: float
    wait: float
    drain_timeout: float
    # The engine's. Empty if something else starts it.
    command: list[str]

    @classmethod
    def of(cls, parsed: Mapping[str, Any]) -> Self:
        url = parsed["url"] or f"http://{socket.getfqdn().lower()}:{parsed['port']}"
        sequences = _MAX_NUM_SEQS.findall(" ".join(parsed["command"]))
        found: dict[str, Any] = {
            "url": url,
            "name": parsed["name"] or _name_of(url),
            "max_active": parsed["max_active"] or (int(sequences[-1]) if sequences else None),
        }
        return cls(**{name: parsed[name] for name in cls.__dataclass_fields__} | found)


def add_arguments(parser: ArgumentParser) -> None:
    add, duration = parser.add_argument, option(values.duration)
    add("--gateway", required=True, type=option(values.engine_url), metavar="URL")
    add("--model", required=True, help="its name on the gateway")
    add("--token-file", required=True, type=Path, metavar="FILE", help="holds the model's join token")
    address = parser.add_mutually_exclusive_group(required=True)
    address.add_argument("--url", type=option(values.engine_url), help="where the gateway reaches the engine")
    address.add_argument("--port", type=_whole(65_535), help="short for --url http://THIS-HOST:PORT")
    add("--name", help="default: the host and the port")
    add("--max-active", type=_whole(MAX_SLOTS), metavar="N", help="default: the command's --max-num-seqs")
    add(
        "--health-path",
        type=option(values.url_path),
        default="/health",
        metavar="PATH",
        help="default: /health",
    )
    add("--lease", type=duration, default="30s", metavar="TIME", help="default: 30s")
    add("--wait", type=duration, default="30m", metavar="TIME", help="for engine or gateway; default: 30m")
    add("--drain-timeout", type=duration, default="10m", metavar="TIME", help="default: 10m")
    add("command", nargs="*", help="after --, the engine's command, to be started and stopped")


def _whole(most: int) -> Callable[[str], int]:
    return option(lambda text: values.whole(1, most)(Decimal(str(text)) if str(text).isdecimal() else text))


def _name_of(url: str) -> str:
    """One address has one name, so a job that is requeued on the same node takes over its old lease."""
    parts = urlsplit(url)
    return re.sub(r"[^A-Za-z0-9.]+", "-", parts.netloc + parts.path)[-MAX_NAME_LENGTH:].strip("-.")
