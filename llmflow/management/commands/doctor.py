from typing import Any

from django.core.management import CommandError

from llmflow.core import config
from llmflow.doctor import examine
from llmflow.doctor.findings import Verdict
from llmflow.management import base


class Command(base.Command):
    help = "Try the secrets, stores, identity provider and engines, and say how to fix what fails."

    def handle(self, *args: Any, **options: Any) -> None:
        failures = 0
        for finding in examine(config.load(config.config_path())):
            self.stdout.write(str(finding))
            failures += finding.verdict is Verdict.FAILED
        if failures:
            raise CommandError(f"{failures} of the checks failed")
