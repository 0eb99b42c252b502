from typing import Any

from llmflow.core import config
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.config.warnings import warnings
from llmflow.management import base


class Command(base.Command):
    help = "Check the configuration and every secret that it names, without contacting any engine."

    def handle(self, *args: Any, **options: Any) -> None:
        path = config.config_path()
        checked = config.load(path, secret_problems)
        for warning in sorted(warnings(checked)):
            self.tell(warning.describe(path))
        counts = {"organisations": checked.orgs, "pools": checked.pools, "models": checked.models}
        summary = ", ".join(f"{name}: {len(items)}" for name, items in counts.items())
        self.stdout.write(f"{path}: OK ({summary})")
