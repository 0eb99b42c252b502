import re
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from django.core.management import CommandParser

from accounts.models import Organisation
from llmflow.core import config
from llmflow.core.config.options import option
from llmflow.core.config.problems import suggestion
from llmflow.core.config.secret_references import secret
from llmflow.core.config.secrets import read_secret
from llmflow.importers.litellm.accounts import LiteLLMAccounts
from llmflow.importers.litellm.config import read_config
from llmflow.importers.litellm.database import read_tables
from llmflow.importers.litellm.hcl import models_as_hcl
from llmflow.importers.report import Report
from llmflow.importers.sources import ImportFailed
from llmflow.management import importing


class Command(importing.Command):
    help = "Print LiteLLM's models as HCL, and import its teams, people, keys and budgets."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--litellm-config", type=Path, required=True, metavar="FILE", help="LiteLLM's config.yaml"
        )
        parser.add_argument(
            "--database-url-file", type=option(secret), metavar="FILE", help="holds its DATABASE_URL"
        )
        parser.add_argument("--org", metavar="NAME", help="for teams and keys that have no organisation")
        parser.add_argument(
            "--gpu-hours-per-dollar", type=option(_rate), metavar="N", help="for budgets and prices"
        )
        super().add_arguments(parser)

    def perform(self, report: Report, options: dict[str, Any]) -> str:
        source, rate = read_config(options["litellm_config"]), options["gpu_hours_per_dollar"]
        if not (url_file := options["database_url_file"]):
            return models_as_hcl(source, rate, report)
        self.require_database()
        if not config.current().models:
            raise ImportFailed(
                "the configuration has no models; add those that --litellm-config alone prints"
            )
        _check_org(options["org"])
        tables = read_tables(read_secret(url_file, config.current()))
        try:
            accounts = LiteLLMAccounts(tables, source, options["org"] or "", rate, report)
        except (InvalidOperation, TypeError, ValueError):
            raise ImportFailed("LiteLLM's database has a limit, a budget or a time that is not one") from None
        work = self.take_in(accounts.wanted, report)
        for org in dict.fromkeys(work.orgs.values()):
            if org.name not in config.current().orgs:
                report.note("Organisations that can only borrow, until an org block gives them a share", org)
        return ""


def _check_org(name: str | None) -> None:
    known = {*Organisation.objects.values_list("name", flat=True), *config.current().orgs}
    if name and name not in known:
        raise ImportFailed(f"there is no organisation {name!r}{suggestion(name, known)}")


def _rate(text: object) -> Decimal:
    if not re.fullmatch(r"[0-9]{0,6}(\.[0-9]{1,9})?", str(text)) or not Decimal(f"0{text}"):
        raise ValueError("must be a number above 0, like 0.5")
    return Decimal(str(text))
