"""Fills an installation with 500 teams, 10,000 keys, 5,000 budgets and a month of usage on every key.

Run with LLMFLOW_CONFIG set. The secret of key n is `llmf-n`.
"""

import os
from datetime import UTC, datetime

TEAMS, KEYS, BUDGETS, GRANTS = 500, 10_000, 5000, 1000
MONTH = ("2026-10-01", "2026-11-01")


def main():
    from django.core.management import call_command
    from django.db import transaction

    from accounts.credentials import digest
    from accounts.models import Key, Organisation, Team
    from budgets.ledger import Record
    from budgets.ledger.store import store
    from budgets.models import Budget
    from tests.benchmarks.rig.contenders import KEY_LIMITS

    call_command("migrate", verbosity=0)
    with transaction.atomic():
        org = Organisation.objects.create(name="north")
        teams = Team.objects.bulk_create(Team(name=f"team-{n}", org=org) for n in range(TEAMS))
        keys = Key.objects.bulk_create(
            Key(id=f"key-{n}", team=teams[n % TEAMS], secret_hash=digest(f"llmf-{n}"), **KEY_LIMITS)
            for n in range(KEYS)
        )
        holders = [("org", org, {"org": org})] + [("team", team, {"team": team}) for team in teams]
        holders += [("key", key, {"team": key.team, "key": key}) for key in keys[: BUDGETS - len(holders)]]
        monthly = {"period": "month"}
        dates = {"starts_at": datetime(2026, 1, 1, tzinfo=UTC), "ends_at": datetime(2100, 1, 1, tzinfo=UTC)}
        # The keys that make requests come early, and so have the same budgets as in the small case.
        terms = [monthly] * (BUDGETS - GRANTS) + [{"period": "once", "label": "grant", **dates}] * GRANTS
        Budget.objects.bulk_create(
            Budget(kind=kind, scope=f"{kind}:{holder}", max_cost=10**17, **owners, **its_terms)
            for (kind, holder, owners), its_terms in zip(holders, terms, strict=True)
        )
        for start in range(0, KEYS, 500):
            store(
                Record(
                    id=f"req_{key.id}",
                    org="north",
                    team=key.team.name,
                    key=key.id,
                    endpoint="chat",
                    model="chat",
                    cost=1000,
                    finished_at=datetime(2026, 10, 1 + place % 31, 12, tzinfo=UTC).timestamp(),
                )
                for place, key in enumerate(keys[start : start + 500])
            )


if __name__ == "__main__":
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"
    django.setup()
    main()
