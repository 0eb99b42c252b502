"""What the commands that import accounts share."""

from collections.abc import Collection, Iterable
from typing import Any

from django.core.management import CommandError, CommandParser
from rich.console import Console
from rich.progress import Progress

from llmflow.importers.report import Report, printable
from llmflow.importers.run import run_import
from llmflow.importers.sources import ImportFailed
from llmflow.importers.steps.work import Work
from llmflow.importers.wanted import Wanted
from llmflow.management import base


class Command(base.Command):
    """HCL goes to standard output, and the plan to standard error."""

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--apply", action="store_true", help="make the changes, and not only show them")
        parser.add_argument("--full", action="store_true", help="list everything, not ten of each kind")

    def perform(self, report: Report, options: dict[str, Any]) -> str:
        """Reads the source, passes any accounts to `take_in`, and returns the HCL."""
        raise NotImplementedError

    def handle(self, *args: Any, **options: Any) -> None:
        report, self._apply, self._has_accounts = Report(), options["apply"], False
        try:
            hcl = self.perform(report, options)
        except ImportFailed as error:
            raise CommandError(f"nothing was imported: {printable(str(error))}") from None
        if hcl:
            self.stdout.write(hcl)
        for line in report.lines(options["full"]):
            self.tell(line)
        if self._has_accounts and not report.changes:
            self.tell("There is nothing to change.")
        elif self._has_accounts:
            self.tell("Imported." if self._apply else "Nothing was changed. To import, add --apply.")

    def take_in(self, wanted: Wanted, report: Report) -> Work:
        self._has_accounts = True
        with Progress(console=Console(stderr=True), disable=not self.stderr.isatty(), transient=True) as bars:

            def track(things: Collection[Any], name: str) -> Iterable[Any]:
                return bars.track(things, description=name) if things else things

            return run_import(wanted, report, track, apply=self._apply)
