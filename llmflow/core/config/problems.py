"""What is wrong with a configuration, and where."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Position(NamedTuple):
    line: int = 1
    column: int = 1


@dataclass(frozen=True, order=True)
class Problem:
    position: Position
    message: str

    def describe(self, file: object) -> str:
        return f"{file}:{self.position.line}:{self.position.column}: {self.message}"


class ProblemError(Exception):
    """One problem that stops the reading of an expression or file. `ConfigError` lists all problems."""

    def __init__(self, position: Position, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(position, message)


class ConfigError(Exception):
    """A configuration that cannot be used. Its text is one line for each problem."""

    def __init__(self, file: object, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(problem.describe(file) for problem in self.problems))


def suggestion(name: str, known: Iterable[str]) -> str:
    """The "did you mean" ending for a message about an unknown name; empty if no known name is close."""
    nearest = difflib.get_close_matches(name[:100].lower(), list(known), n=1)
    return f'; did you mean "{nearest[0]}"?' if nearest else ""


def setting_suggestion(name: str, known: Iterable[str]) -> str:
    """Like `suggestion`, but only for a slip. Settings that share most of their letters mean other things."""
    settings, words = list(known), re.split(r"[_-]|(?<=[a-z])(?=[A-Z])", name[:100])
    words = [word.lower() for word in words]
    slips = [setting for setting in settings if _is_misspelt(words, setting.split("_"))]
    longer = [setting for setting in settings if set(words) < set(setting.split("_"))]
    if slips:
        return suggestion("_".join(words), slips)
    return f'; did you mean "{longer[0]}"?' if len(longer) == 1 else ""


def _is_misspelt(written: list[str], right: list[str]) -> bool:
    if len(written) != len(right):
        return "".join(written) == "".join(right)
    return all(
        difflib.SequenceMatcher(None, word, meant).ratio() >= (0.66 if word[:1] == meant[:1] else 0.85)
        for word, meant in zip(written, right, strict=True)
    )
