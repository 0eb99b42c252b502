"""The longest that a change to very many keys or people holds the write lock. Add --postgres for PostgreSQL.

A second thread takes the lock again and again meanwhile, as another admin would, and notes its longest wait.
"""

import contextlib
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from llmflow.core import config
from tests.support.configuration import write_config
from tests.support.real import postgres_server

KEYS, PEOPLE, TEAMS, PASTED = 20_000, 5_000, 500, 500


def timed(name, change):
    from django.db import connection, transaction

    from accounts import audit
    from accounts.services.base import locked_transaction

    holds, waits, done, lock_head = [], [0.0], threading.Event(), audit.lock_head
    changer, commit, taken_at = threading.current_thread(), connection.commit, []

    def noting_lock():
        head = lock_head()
        if threading.current_thread() is changer and not taken_at:
            taken_at.append(time.perf_counter())
        return head

    def noting_commit():
        commit()
        if taken_at:
            holds.append(time.perf_counter() - taken_at.pop())

    def other_admin():
        while not done.wait(0.1):
            asked = time.perf_counter()
            with locked_transaction():
                waits.append(time.perf_counter() - asked)
        transaction.get_connection().close()

    audit.lock_head, connection.commit = noting_lock, noting_commit
    (other := threading.Thread(target=other_admin)).start()
    started = time.perf_counter()
    try:
        change()
    finally:
        took = time.perf_counter() - started
        done.set()
        other.join()
        audit.lock_head, connection.commit = lock_head, commit
    print(f"{name:44} {took:5.1f} s in all; longest hold {max(holds):.2f} s, longest wait {max(waits):.2f} s")


def measure():
    from django.core.management import call_command
    from django.db import connection

    from accounts.actor import Actor
    from accounts.models import Key, RoleBinding, Team, User
    from accounts.services import people, restrictions, roles, tree, upkeep
    from tests.support.invitations import bring_in

    call_command("migrate", verbosity=0)
    operator = Actor.operator()

    def seeded(name, teams=1, members=1):
        org = tree.create_org(operator, name)
        labs = Team.objects.bulk_create(Team(name=f"{name}-{n}", org=org) for n in range(teams))
        users = User.objects.bulk_create(User(name=f"{name}-{n}") for n in range(members))
        RoleBinding.objects.bulk_create(
            RoleBinding(user=user, role="member", team=labs[n % teams]) for n, user in enumerate(users)
        )
        Key.objects.bulk_create(
            Key(secret_hash=f"{name}{n}", team=labs[n % teams], owner=users[n % members], required_access=2)
            for n in range(KEYS)
        )
        connection.cursor().execute("ANALYZE")
        return org, labs[0], users[0]

    _, team, user = seeded("person")
    timed("Lower the limits of 20,000 keys", lambda: restrictions.set_member_limits(operator, team, rpm=5))
    timed("Remove the role that they rest on", lambda: roles.remove_role(operator, user, "member", team))
    timed("Disable their owner", lambda: people.disable_user(operator, user))
    _, team, _ = seeded("team", members=PEOPLE)
    started = time.perf_counter()
    upkeep.review_access()
    print(f"{'Review 5,000 people, with nothing to do':44} {time.perf_counter() - started:5.1f} s in all")
    timed("Disable a team of 5,000 with 20,000 keys", lambda: tree.disable_team(operator, team))
    org, team, _ = seeded("org", TEAMS, PEOPLE)
    names = [f"student-{n}" for n in range(PASTED)]
    timed("Add 500 new people to a team", lambda: bring_in("\n".join(names), team, create=True))
    timed("Disable an organisation of 500 such teams", lambda: tree.disable_org(operator, org))
    assert not Key.objects.live().exists()


def main():
    import django

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, store = Path(name), ""
        if "--postgres" in sys.argv:
            (folder / "dsn").write_text(stack.enter_context(postgres_server()).new_database())
            store = 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}'
        config.activate(config.load(write_config(folder, store)))
        os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"
        django.setup()
        measure()


if __name__ == "__main__":
    main()
