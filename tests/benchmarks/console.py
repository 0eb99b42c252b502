"""Every page of the console with 500 teams and 10,000 keys, on SQLite, through Django's whole stack.

It fails if a page takes 300 ms. Each key has usage on five of the last 30 days, and there are 5,000 budgets.
Usage has a price and funding codes, and one day of it has been repriced for everyone.
"""

import argparse
import os
import random
import re
import statistics
import sys
import tempfile
import time
from decimal import Decimal
from pathlib import Path

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
os.environ.pop("LLMFLOW_TEST_DATABASE", None)
django.setup()

from django.conf import settings  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402
from django.test.utils import CaptureQueriesContext  # noqa: E402
from django.utils import timezone  # noqa: E402

from accounts.models import AuditEntry, AuditHead, Key, Organisation, RoleBinding, Team, User  # noqa: E402
from accounts.services import tokens, tree  # noqa: E402
from budgets.adjustments import services as adjustments  # noqa: E402
from budgets.ledger.store import store  # noqa: E402
from budgets.models import Budget, UsageRecord  # noqa: E402
from budgets.periods import DAY  # noqa: E402
from budgets.reports.ranges import Days, today  # noqa: E402
from llmflow.core import config, secret_key  # noqa: E402
from proxy import runtime  # noqa: E402
from proxy.gateway import Gateway  # noqa: E402
from tests.llmflow.console.conftest import SETTINGS, Visitor, add_former_accounts  # noqa: E402
from tests.llmflow.console.test_permissions import ROWS  # noqa: E402
from tests.support.accounts import OPERATOR, make_cast  # noqa: E402
from tests.support.billing import billed, billing  # noqa: E402
from tests.support.configuration import write_config  # noqa: E402

TEAMS, KEYS, PEOPLE, BUDGETS, DAYS_USED = 500, 10_000, 5000, 5000, 5
LIMIT_MS = 300
ROLES = ("proxy_admin", "org_admin", "member")
GROUPINGS = ("key", "user", "project", "tag", "grant", "team&then=model", "team&then=day", "key&then=day")
VIEWS = [f"usage?group={grouping}" for grouping in GROUPINGS]
VIEWS += ["keys?q=batch+99", "keys?page=400", "people?q=member-49", "audit?q=key-99", "requests?hours=168"]
VIEWS += ["requests?hours=168&q=member-49"]


def seed():
    call_command("migrate", verbosity=0)
    tree.create_declared(OPERATOR, config.current())
    cast, orgs = make_cast(), list(Organisation.objects.all())
    Team.objects.bulk_create(
        Team(name=f"team-{n}", org=orgs[n % 2]) for n in range(TEAMS - Team.objects.count())
    )
    teams = list(Team.objects.select_related("org").order_by("pk"))
    users = [cast.member, User.objects.create(name="colleague")]
    users += User.objects.bulk_create(User(name=f"member-{n}") for n in range(2, PEOPLE))
    RoleBinding.objects.bulk_create(
        RoleBinding(user=user, role="member", team=teams[n % TEAMS if n > 1 else 0])
        for n, user in enumerate(users)
        if n
    )
    keys = Key.objects.bulk_create(
        Key(id=f"key-{n}", name=f"batch {n}", team=teams[n % TEAMS], owner=users[n % PEOPLE])
        for n in range(KEYS)
    )
    capped = [("team", team.name, team, None) for team in teams]
    capped += [("key", key.id, key.team, key) for key in keys[: BUDGETS - TEAMS]]
    Budget.objects.bulk_create(
        Budget(kind=kind, scope=f"{kind}:{name}", team=team, key=key, period="month", max_cost=10**8)
        for kind, name, team, key in capped
    )
    seed_history(keys)
    terms = {"kind": "gateway", "reason": "A typo", "model": "chat", "output_per_mtok": Decimal(1)}
    adjustments.adjust(
        OPERATOR, adjustments.Repricing(id="adj_0", days=Days.through(today(), today()), **terms)
    )
    tree.create_project(OPERATOR, cast.nlp, "parser")
    tokens.create_token(OPERATOR, cast.member)
    add_former_accounts(cast)


def seed_history(keys):
    dice, now, first = random.Random(1), time.time(), AuditHead.objects.get().number + 1
    whose = {key: {"org": key.team.org.name, "team": key.team.name} for key in keys}
    AuditEntry.objects.bulk_create(
        AuditEntry(number=number, at=timezone.now(), action="key.created", target=key.id, **whose[key])
        for number, key in enumerate(keys, first)
    )
    AuditHead.objects.update(number=first + len(keys))
    for start in range(0, len(keys), 100):
        store(
            billed(
                **whose[key],
                key=key.id,
                user_id=key.owner_id,
                tokens=(0, 100, 0),
                grant=f"grant-{key.team_id % 100}",
                finished_at=now - days * DAY,
                model=dice.choice(["chat", "coder"]),
            )
            for key in keys[start : start + 100]
            for days in dice.sample(range(30), DAYS_USED)
        )


def pages():
    names = {
        "key": "key-0",
        "token": User.objects.get(name="member").tokens.get().pk,
        "role": RoleBinding.objects.get(user__name="colleague").pk,
        "budget": Budget.objects.get(scope="team:nlp").pk,
        "request": UsageRecord.objects.filter(key="key-0").first().pk,
    }
    paths = dict.fromkeys(row.path.format(**names) for row in ROWS if not row.path.endswith(".csv"))
    return [*paths, *VIEWS, f"statements/north/{today():%Y-%m}"]


def measure(visitor, path, runs=3):
    """The median in milliseconds, and the number of queries. None for a page that they may not open."""
    with CaptureQueriesContext(connection) as queries:
        status = visitor.get(path).status_code
    assert status in (200, 403, 404), (path, status)
    if status != 200:
        return None
    count, times = len(queries), []
    for _ in range(runs):
        began = time.perf_counter()
        visitor.get(path)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000, count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the database here, and use it again")
    parser.add_argument("--seed-only", action="store_true")
    parser.add_argument("--only", default="", help="a regular expression for the paths to open")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        runtime.running = Gateway(
            config.activate(config.load(write_config(folder, *SETTINGS, billing()))), folder / "data"
        )
        connection.settings_dict["NAME"] = database = folder / "console.sqlite3"
        if not database.exists():
            seed()
        # Each run has a secret key of its own, and a kept database would refuse any but the first.
        AuditHead.objects.update(key_fingerprint=secret_key.fingerprint(settings.SECRET_KEY))
        if options.seed_only:
            return
        visitors, results = [Visitor(User.objects.get(name=role)) for role in ROLES], []
        print(f"{'ms (queries)':42}", *(f"{role:>12}" for role in ROLES))
        for path in filter(re.compile(options.only).search, pages()):
            row = [measure(visitor, path) for visitor in visitors]
            print(f"/{path:41}", *("{:7.0f} ({:2})".format(*cell) if cell else " " * 12 for cell in row))
            results += filter(None, row)
    slowest = max(results)[0]
    print(f"median {statistics.median(ms for ms, _ in results):.0f} ms, slowest {slowest:.0f} ms")
    sys.exit(slowest >= LIMIT_MS)


if __name__ == "__main__":
    main()
