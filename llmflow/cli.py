"""The command line: Django's own, with `-c FILE`, hyphens in names, and no traceback for a user's error."""

import difflib
import io
import os
import pkgutil
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from llmflow.core import config
from llmflow.core.config.schema import Config, Store
from llmflow.core.config.secrets import SecretError
from llmflow.management import commands
from llmflow.server import accepted_config
from llmflow.server.reload_signal import postpone_reloads

# These commands must work when the configuration file is missing or wrong, so they read it themselves.
RUN_WITHOUT_CONFIG = {"init", "quickstart", "check_config", "doctor", "simulate", "makemigrations", "help"}
# Django's commands that write. Ours write through the audit log, which checks the secret key itself.
UNAUDITED_WRITERS = {"flush", "loaddata", "createsuperuser", "changepassword", "remove_stale_contenttypes"}
COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A report is UTF-8 in any locale, as it is from the API.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    arguments = _take_config_option(sys.argv[1:]) or ["help"]
    if arguments[0] == "join":
        from llmflow.joining import command

        command.main(arguments[1:])
    if arguments[0] == "version" or "--version" in arguments:
        sys.stdout.write(f"llmflow {_version()}\n")
        return
    if not arguments[0].startswith("-"):
        arguments[0] = arguments[0].replace("-", "_")
    if arguments[0] == "serve":
        postpone_reloads()
        if "--worker" in arguments:
            accepted_config.take_up()
    if arguments[0] in RUN_WITHOUT_CONFIG or {"-h", "--help"} & set(arguments):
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
    from django.db import Error

    from llmflow.core.db.faults import NO_ROOM, cause_of

    _refuse_misspelling(arguments[0])
    try:
        settings.INSTALLED_APPS  # noqa: B018 - Django would hide why its settings did not load.
        if arguments in (["help"], ["-h"], ["--help"]):
            sys.stdout.write(_overview())
        else:
            if arguments[0] in UNAUDITED_WRITERS:
                _check_key()
            execute_from_command_line([sys.argv[0], *arguments])
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    except Error as error:
        sys.exit(f"cannot use the database: {cause_of(error)}")
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        sys.exit(f"the disk is full: {error}")


def _check_key() -> None:
    import django

    django.setup()
    from accounts import audit

    audit.check_key()


def _overview() -> str:
    """The help text. Django's own would list llmflow's few commands among thirty others."""
    import django
    from django.core.management import load_command_class

    django.setup()
    rows = [f"  {name.replace('_', '-'):16}{load_command_class('llmflow', name).help}\n" for name in COMMANDS]
    return (
        f"usage: {Path(sys.argv[0]).name} COMMAND [-c FILE] [options]\n\n{''.join(rows)}\n"
        "`COMMAND --help` shows its options. `help --commands` also lists Django's own.\n"
    )


def _refuse_misspelling(name: str) -> None:
    """Suggests the nearest command. Django would do so only after loading the configuration file."""
    from django.core import management

    if name in COMMANDS or name in management.find_commands(management.__path__[0]):
        return
    if nearest := difflib.get_close_matches(name, COMMANDS, n=1, cutoff=0.7):
        sys.exit(f"there is no such command; did you mean `{nearest[0].replace('_', '-')}`?")


def _version() -> str:
    try:
        return metadata.version("llmflow")
    except metadata.PackageNotFoundError:  # Run from a checkout, not installed.
        project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
        return str(project["project"]["version"])


def _take_config_option(arguments: list[str]) -> list[str]:
    """Settings load before a command parses its options, so the file's name is taken out here."""
    # For `shell`, -c means a line of Python.
    flags = ("--config",) if arguments[:1] == ["shell"] else ("--config", "-c")
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        # What follows may be another program's command, as after `join`.
        if word == "--":
            return [*rest, word, *words]
        flag, _, attached = word.partition("=")
        if word.startswith("-c") and flag != "-c":
            flag, attached = "-c", word[2:]
        if flag not in flags:
            rest.append(word)
        elif path := attached or next(words, ""):
            os.environ["LLMFLOW_CONFIG"] = path
        else:
            sys.exit(f"{flag} needs the path of a configuration file")
    return rest
