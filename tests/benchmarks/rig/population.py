"""Fills an installation with the given number of people, in teams of 20. Run with LLMFLOW_CONFIG set.

Each person and team has a budget. A person has two keys, and 100 requests in ten bursts over the last week.
Person n is `person-n`, and their keys' secrets are `llmf-2n` and the next. A team's first is its admin.
"""

import os
import sys
import time

TEAM_SIZE, REQUESTS_EACH, BURST, WEEK = 20, 100, 10, 7 * 86400


def main(count):
    from django.core.management import call_command
    from django.db import connection, transaction

    from accounts.credentials import digest
    from accounts.models import Key, Organisation, RoleBinding, Team, User
    from accounts.models.keys import TeamAccess
    from budgets.models import Budget
    from tests.benchmarks.rig.history import fill_ledger

    call_command("migrate", verbosity=0)
    with transaction.atomic():
        org = Organisation.objects.create(name="north")
        teams = Team.objects.bulk_create(Team(name=f"team-{n}", org=org) for n in range(count // TEAM_SIZE))
        people = User.objects.bulk_create(User(pk=n + 1, name=f"person-{n}") for n in range(count))
        places = [{"user": user, "team": teams[n // TEAM_SIZE]} for n, user in enumerate(people)]
        RoleBinding.objects.bulk_create(
            RoleBinding(role="member" if n % TEAM_SIZE else "team_admin", **place)
            for n, place in enumerate(places)
        )
        Key.objects.bulk_create(
            Key(
                id=f"key-{n}",
                team=teams[n // 2 // TEAM_SIZE],
                owner=people[n // 2],
                secret_hash=digest(f"llmf-{n}"),
                required_access=TeamAccess.MAKE_KEYS,
            )
            for n in range(2 * count)
        )
        scopes = [("team", team.name, {"team": team}) for team in teams]
        scopes += [("user", f"{place['team']}/{place['user'].pk}", place) for place in places]
        Budget.objects.bulk_create(
            Budget(kind=kind, scope=f"{kind}:{name}", period="month", max_cost=10**15, **owners)
            for kind, name, owners in scopes
        )
    records = count * REQUESTS_EACH
    columns = {
        "finished_at": f"datetime({int(time.time()) - WEEK} + i * {WEEK} / {records}, 'unixepoch')",
        "org": "'north'",
        "team": f"'team-' || (k / {TEAM_SIZE})",
        "project": "''",
        "key": f"'key-' || (2 * k + i / {BURST * count} % 2)",
        "user_id": "k + 1",
        "model": "'chat'",
    }
    fill_ledger(connection, records, f"i / {BURST} * 7919 % {count}", columns)


if __name__ == "__main__":
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"
    django.setup()
    main(int(sys.argv[1]))
