from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from llmflow.core.db.migrations import missing_migrations


class Command(BaseCommand):
    """A command of ours. `llmflow.cli` has acted on -c already; it is declared here for --help."""

    requires_system_checks = []
    suppressed_base_arguments = {"--settings", "--pythonpath", "--no-color", "--force-color", "--verbosity"}

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand.replace("_", "-"), **kwargs)
        parser.add_argument("-c", "--config", metavar="FILE", help="default: $LLMFLOW_CONFIG, or gateway.hcl")
        return parser

    def tell(self, message: str) -> None:
        """Messages go to standard error, leaving standard output to results."""
        self.stderr.write(message, style_func=str)

    def require_database(self) -> None:
        if missing := missing_migrations():
            raise CommandError(f"the database lacks migration {missing[0]}; run `migrate` or `serve` first")
