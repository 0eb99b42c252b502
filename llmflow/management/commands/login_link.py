from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser

from accounts.actor import Actor
from accounts.identity import session_store
from accounts.models import User
from accounts.services import people
from llmflow.core import config, links
from llmflow.management import base


class Command(base.Command):
    help = "Print a link that signs in to the console. It works once, within 10 minutes."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user", nargs="?", metavar="USER", help="default: the operator, with every right")

    def handle(self, *args: Any, **options: Any) -> None:
        if config.current().store.kind == "memory":
            raise CommandError("a memory store is out of any command's reach; sign in with the master key")
        self.require_database()
        user = None
        if options["user"] is not None and not (user := User.objects.named(options["user"]).first()):
            raise CommandError(f'there is no user "{options["user"]}"')
        try:
            if user:
                people.check_is_meant("user", user, options["user"])
            secret = session_store.create_login_link(Actor.operator(), user)
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from None
        self.stdout.write(links.absolute(f"/console/link/{secret}"))
