from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection

from accounts.models import Team
from llmflow.core import config
from llmflow.core.config.problems import Problem
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.config.warnings import warnings
from llmflow.core.db.connections import is_yet_to_be_created, using_database
from llmflow.core.db.settings import database
from llmflow.management import base
from proxy.declared.plan import Plan
from proxy.declared.stored import Stored


class Command(base.Command):
    help = "Check the configuration, its secrets and its renames, without contacting any engine."

    def handle(self, *args: Any, **options: Any) -> None:
        path = config.config_path()
        checked = config.load(path, secret_problems)
        if problems := self._conflicts_with_database(checked):
            raise config.ConfigError(path, problems)
        if zeros := checked.jwt and checked.jwt.zero_limits():
            raise config.ConfigError(path, zeros.values())
        for warning in sorted(warnings(checked)):
            self.tell(warning.describe(path))
        counts = {"organisations": checked.orgs, "pools": checked.pools, "models": checked.models}
        summary = ", ".join(f"{name}: {len(items)}" for name, items in counts.items())
        self.stdout.write(f"{path}: OK ({summary})")

    def _conflicts_with_database(self, checked: config.Config) -> list[Problem]:
        if checked.store.kind == "memory":
            return []
        try:
            if is_yet_to_be_created(settings := database(checked, checked.data_dir)):
                return []
            with using_database(settings):
                if Team._meta.db_table not in connection.introspection.table_names():
                    return []
                return Plan(checked, Stored()).problems
        except (Error, ImproperlyConfigured, OSError) as error:
            # A file is often checked away from its database, and `serve` makes the same check.
            cause = str(error).partition("\n")[0]
            self.tell(f"warning: renames and moves were not checked, as the database cannot be read: {cause}")
            return []
