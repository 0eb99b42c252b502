from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from llmflow.core.config.options import option
from llmflow.core.config.schema.identity import domain
from llmflow.importers.report import Report
from llmflow.importers.slurm.accounts import SlurmAccounts
from llmflow.importers.slurm.dump import read_dump
from llmflow.management import importing


class Command(importing.Command):
    help = "Import Slurm's accounts, members and coordinators, and print their shares as HCL."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path, help="from `sacctmgr dump CLUSTER file=FILE`")
        parser.add_argument(
            "--mail-domain", type=option(domain), metavar="DOMAIN", help="name people USER@DOMAIN"
        )
        super().add_arguments(parser)

    def perform(self, report: Report, options: dict[str, Any]) -> str:
        accounts = SlurmAccounts(read_dump(options["file"]), options["mail_domain"] or "", report)
        self.require_database()
        return accounts.as_hcl(self.take_in(accounts.wanted, report))
