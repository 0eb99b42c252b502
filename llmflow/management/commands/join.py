from django.core.management import BaseCommand

from llmflow.joining import command
from llmflow.joining.options import HELP


class Command(BaseCommand):
    """Lists the command in the help. `llmflow.cli` runs it without Django."""

    help = HELP

    def print_help(self, prog_name: str, subcommand: str) -> None:
        command.main(["--help"])
