"""Commands' options that are written like values in the file."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any


def option(read: Callable[[object], Any]) -> Callable[[str], Any]:
    """Lets a reader of configuration values check an option, in its own words."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert
