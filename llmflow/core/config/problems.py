"""What is wrong with a configuration, and where."""

import difflib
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
