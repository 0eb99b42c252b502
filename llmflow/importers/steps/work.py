from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, Team, User
from llmflow.importers.memory import ROWS_AT_ONCE, Memory
from llmflow.importers.report import Report
from llmflow.importers.wanted import Wanted

T = TypeVar("T")

# Takes some things and what to call them, and gives them back one by one as it shows progress.
Track = Callable[[Collection[Any], str], Iterable[Any]]


@dataclass
class Work:
    """One import, as its steps pass it on."""

    actor: Actor
    wanted: Wanted
    memory: Memory
    report: Report
    track: Track
    # What each of the source's IDs has become. Whatever is out of service here is left out.
    orgs: dict[str, Organisation] = field(default_factory=dict)
    teams: dict[str, Team] = field(default_factory=dict)
    projects: dict[str, Project] = field(default_factory=dict)
    people: dict[str, User] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    # The primary keys of a person and of an organisation that they were offboarded from.
    offboarded: set[tuple[int, int]] = field(default_factory=set)


def in_groups(things: Iterable[T]) -> Iterator[list[T]]:
    """Each is small enough for one query."""
    rest = iter(things)
    while group := list(islice(rest, ROWS_AT_ONCE)):
        yield group
