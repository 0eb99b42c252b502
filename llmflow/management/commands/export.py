import os
import sys
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser
from django.db import Error

from accounts.actor import Actor
from accounts.models import Names, Organisation
from budgets.reports import formats, spend
from budgets.reports.ranges import parse_month, parse_range
from llmflow.core.db.faults import cause_of
from llmflow.management import base
from proxy.statements.monthly import as_report, statements_of


class Command(base.Command):
    help = "Write a spend report, or a month's statements, to standard output."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--from", metavar="DATE", help="included; a day like 2026-10-01, or RFC 3339")
        parser.add_argument("--to", metavar="DATE", help="excluded")
        parser.add_argument("--group-by", help=f"any of {', '.join(spend.GROUPS)}; org,team by default")
        parser.add_argument("--pauses", action="store_true", help=f"add {', '.join(spend.PAUSES)}")
        parser.add_argument("--statement", metavar="MONTH", help="the statements of a month like 2026-10")
        parser.add_argument("--org", help="only this organisation")
        parser.add_argument("--format", default="csv", choices=formats.FORMATS)

    def handle(self, *args: Any, **options: Any) -> None:
        self.require_database()
        try:
            report = _report(options)
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from None
        try:
            for piece in formats.FORMATS[options["format"]](report):
                self.stdout.write(piece, ending="")
        except Error as error:
            self.stdout.write(formats.FAILURE_LINE, ending="")
            raise CommandError(f"the report is incomplete: {cause_of(error)}") from None
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python's last flush must not complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)


def _report(options: dict[str, Any]) -> spend.Report:
    actor, org = Actor.operator(), options["org"] or ""
    if options["statement"] is not None:
        if options["from"] or options["to"] or options["group_by"]:
            raise CommandError("--statement takes no --from, --to or --group-by")
        return as_report(statements_of(actor, parse_month(options["statement"]), org))
    if not (options["from"] and options["to"]):
        raise CommandError("give --from and --to, or --statement")
    if org and not Organisation.objects.filter(name=Names.load().current("org", org)).exists():
        raise CommandError(f"there is no organisation called {org}")
    period, groups = parse_range(options["from"], options["to"]), options["group_by"] or "org,team"
    where = {"org": org} if org else {}
    return spend.report(actor, period, spend.parse_groups(groups), with_pauses=options["pauses"], **where)
