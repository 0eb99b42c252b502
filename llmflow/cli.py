"""The command line: Django's own, with `-c FILE`, hyphens in names, and no traceback for a mistake."""

import os
import sys

from llmflow import config
from llmflow.config.schema import Config, Store
from llmflow.config.secrets import SecretError

# These read the file themselves, if at all, and must work when it is missing or wrong.
STANDALONE = {"init", "quickstart", "check_config", "doctor", "simulate", "makemigrations", "help", "version"}


def main() -> None:
    arguments = _take_config_option(sys.argv[1:]) or ["help"]
    if not arguments[0].startswith("-"):
        arguments[0] = arguments[0].replace("-", "_")
    if arguments[0] in STANDALONE or {"-h", "--help", "--version"} & set(arguments):
        config.activate(Config(store=Store(kind="memory")))
    os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"
    try:
        _run(arguments)
    except (config.ConfigError, SecretError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _run(arguments: list[str]) -> None:
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured
    from django.core.management import execute_from_command_line
    from django.db import OperationalError

    try:
        settings.INSTALLED_APPS  # noqa: B018 - Django would hide why its settings did not load.
        execute_from_command_line([sys.argv[0], *arguments])
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    except OperationalError as error:
        sys.exit(f"cannot use the database: {str(error).splitlines()[0]}")


def _take_config_option(arguments: list[str]) -> list[str]:
    """Settings load before a command parses its options, so the file's name is taken out here."""
    # For `shell`, -c means a line of Python.
    flags = ("--config",) if arguments[:1] == ["shell"] else ("--config", "-c")
    rest = []
    words = iter(arguments)
    for word in words:
        flag, _, attached = word.partition("=")
        if flag not in flags:
            rest.append(word)
        elif path := attached or next(words, ""):
            os.environ["LLMFLOW_CONFIG"] = path
        else:
            sys.exit(f"{flag} needs the path of a configuration file")
    return rest
