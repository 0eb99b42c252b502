import os
import sys
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser
from django.db import Error

from accounts.actor import Actor
from budgets.reports import formats, spend
from budgets.reports.ranges import parse_range
from llmflow.core.db.faults import cause_of
from llmflow.management import base


class Command(base.Command):
    help = "Write a spend report to standard output."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--from", required=True, metavar="DATE", help="included; 2026-10-01 (UTC) or RFC 3339"
        )
        parser.add_argument("--to", required=True, metavar="DATE", help="excluded")
        parser.add_argument("--group-by", default="org,team", help=f"any of {', '.join(spend.GROUPS)}")
        parser.add_argument("--format", default="csv", choices=formats.FORMATS)

    def handle(self, *args: Any, **options: Any) -> None:
        self.require_database()
        try:
            period = parse_range(options["from"], options["to"])
            groups = spend.parse_groups(options["group_by"])
            report = spend.report(Actor.operator(), period, groups)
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
