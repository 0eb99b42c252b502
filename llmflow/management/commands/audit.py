import re
from typing import Any

from django.core.management import CommandError, CommandParser, call_command

from accounts import audit
from accounts.actor import Actor
from accounts.models import AuditHead
from llmflow.core.db.migrations import existing_columns
from llmflow.core.secret_key import WrongKey
from llmflow.management import base


class Command(base.Command):
    help = "Check the audit log's hash chain and print its head, or begin a new chain under another key."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["verify", "new-chain"])
        parser.add_argument(
            "--head", metavar="NUMBER:DIGEST", help="an earlier head, which must still be there"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        kept = _parse_head(options["head"]) if options["head"] else None
        if not existing_columns(AuditHead._meta.db_table):
            self.require_database()
        if options["action"] == "new-chain":
            self._begin_new_chain()
        try:
            head = audit.verify(kept)
        except audit.BrokenChain as error:
            raise CommandError(str(error)) from None
        if start := audit.chain_start():
            self.tell(f"A new chain began at entry {start}. Earlier entries are vouched for only since then.")
        self.tell(f"The audit log is intact. Entries: {head.number}. Keep this head somewhere else:")
        self.stdout.write(str(head))

    def _begin_new_chain(self) -> None:
        try:
            audit.verify()
        except (audit.BrokenChain, WrongKey):
            # The key is the very thing that an ordinary migration would refuse.
            call_command("migrate", verbosity=0, skip_checks=True, any_key=True)
            audit.begin_new_chain(Actor.operator())
        else:
            self.tell("The log verifies with this key, so no new chain was begun.")


def _parse_head(text: str) -> AuditHead:
    if not (match := re.fullmatch(r"0:|([1-9][0-9]{0,17}):([0-9a-f]{64})", text.strip())):
        raise CommandError("--head takes NUMBER:DIGEST, as `audit verify` printed it")
    return AuditHead(number=int(match[1] or 0), digest=match[2] or "")
