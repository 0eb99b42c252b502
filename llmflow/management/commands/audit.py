import re
from typing import Any

from django.core.management import CommandError, CommandParser

from accounts import audit
from accounts.models import AuditHead
from llmflow.management import base


class Command(base.Command):
    help = "Check the audit log's hash chain, and print its head for safekeeping."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["verify"])
        parser.add_argument(
            "--head", metavar="NUMBER:DIGEST", help="an earlier head, which must still be there"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        self.require_database()
        try:
            head = audit.verify(_parse_head(options["head"]) if options["head"] else None)
        except audit.BrokenChain as error:
            raise CommandError(str(error)) from None
        self.tell(f"The audit log is intact. Entries: {head.number}. Keep this head somewhere else:")
        self.stdout.write(str(head))


def _parse_head(text: str) -> AuditHead:
    if not (match := re.fullmatch(r"0:|([1-9][0-9]{0,17}):([0-9a-f]{64})", text.strip())):
        raise CommandError("--head takes NUMBER:DIGEST, as `audit verify` printed it")
    return AuditHead(number=int(match[1] or 0), digest=match[2] or "")
