"""Reports, a budget refresh and the storing of records, on SQLite, at two sizes of one month's history.

Requests are spread evenly over the keys and the month, which is the worst case for rollups. The rollups are
summed from the records by SQL, and each report's total is checked against the records'.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
os.environ.pop("LLMFLOW_TEST_DATABASE", None)
django.setup()

from django.core.management import call_command  # noqa: E402
from django.db import connection, transaction  # noqa: E402

from accounts.actor import Actor  # noqa: E402
from accounts.models import User  # noqa: E402
from budgets.ledger import Record  # noqa: E402
from budgets.ledger.store import store  # noqa: E402
from budgets.models import Budget, Period, Rollup  # noqa: E402
from budgets.money import nano  # noqa: E402
from budgets.reports import formats, spend  # noqa: E402
from budgets.reports.ranges import parse_range  # noqa: E402
from budgets.reports.scope_spend import with_spend  # noqa: E402
from tests.benchmarks.rig.history import fill_ledger  # noqa: E402

KEYS, TEAMS, BUDGETS = 10_000, 500, 1000
START, NOW = datetime(2026, 10, 1, tzinfo=UTC), datetime(2026, 10, 31, 23, tzinfo=UTC)
MONTH = ("2026-10-01", "2026-11-01")
LOCAL_MONTH = ("2026-10-01T00:00:00-05:30", "2026-11-01T00:00:00-05:30")
REPORTS = [
    (MONTH, "org,team"),
    (MONTH, "org,team,project,model"),
    (MONTH, "key"),
    (MONTH, "user"),
    (MONTH, "day,org"),
    (LOCAL_MONTH, "org,team"),
    (LOCAL_MONTH, "key"),
]

# For request i, made by key k. A team has two projects, a person two keys, and a key uses two of six models.
COLUMNS = {
    "org": "'org-' || (k % 500 % 5)",
    "team": "'team-' || (k % 500)",
    "project": "'project-' || (k / 500 % 2)",
    "key": "'key-' || k",
    "user_id": "1 + k % 5000",
    "model": "'model-' || ((k + h / 10000 % 2) % 6)",
}


def seed(count):
    call_command("migrate", verbosity=0)
    finished_at = f"datetime({int(START.timestamp())} + i * 2678400 / {count}, 'unixepoch')"
    fill_ledger(connection, count, f"h % {KEYS}", COLUMNS | {"finished_at": finished_at})
    User.objects.bulk_create(User(pk=n + 1, name=f"person-{n}") for n in range(KEYS // 2))
    scopes = [f"org:org-{n}" for n in range(5)] + [f"team:team-{n}" for n in range(TEAMS)]
    scopes += [f"key:key-{n}" for n in range(BUDGETS - len(scopes))]
    Budget.objects.bulk_create(
        Budget(kind=scope.partition(":")[0], scope=scope, period=Period.values[n % 3], max_cost=10**12)
        for n, scope in enumerate(scopes)
    )


def median_ms(work, runs=3):
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def report(dates, groups):
    return spend.report(Actor.operator(), parse_range(*dates), spend.parse_groups(groups))


def recorded_cost(dates):
    moments = (datetime.fromisoformat(date if "T" in date else f"{date}T00:00Z") for date in dates)
    start, end = (f"{moment.astimezone(UTC):%F %T}" for moment in moments)
    with connection.cursor() as cursor:
        query = "SELECT sum(cost) FROM budgets_usagerecord WHERE +finished_at >= %s AND +finished_at < %s"
        return cursor.execute(query, [start, end]).fetchone()[0]


def storing_us(keys):
    """For each record, in batches of 500, up to the commit."""
    choose = random.Random(1).randrange

    def batch():
        for k in (choose(keys) for _ in range(500)):
            who = {
                "org": f"org-{k % 5}",
                "team": f"team-{k % TEAMS}",
                "key": f"key-{k}",
                "user_id": 1 + k % 5000,
            }
            what = {"endpoint": "chat", "model": f"model-{k % 6}", "pool": "main", "cost": 1000}
            yield Record(id=f"req_f{uuid.uuid4().hex}", finished_at=NOW.timestamp(), **who, **what)

    batches = iter([list(batch()) for _ in range(5)])
    with transaction.atomic():
        taken = median_ms(lambda: store(next(batches)), runs=5)
        transaction.set_rollback(True)
    return taken * 1000 / 500


def measure(count):
    print(f"{count:,} records, {Rollup.objects.filter(span='day').count():,} daily rollups by key")
    expected = {dates: recorded_cost(dates) for dates in (MONTH, LOCAL_MONTH)}
    for dates, groups in REPORTS:
        assert sum(nano(row[-2]) for row in report(dates, groups).rows) == expected[dates]
        taken = median_ms(lambda: "".join(formats.as_csv(report(dates, groups))))  # noqa: B023
        print(f"  report from {dates[0]} by {groups}: {taken:.0f} ms", flush=True)
    taken = median_ms(lambda: list(with_spend(Budget.objects.all(), NOW)), 9)
    print(f"  refresh of {BUDGETS} budgets: {taken:.0f} ms")
    for keys in (10, KEYS):
        print(f"  storing, {keys} keys active: {storing_us(keys):.0f} µs a record", flush=True)


def use(path):
    connection.close()
    connection.settings_dict["NAME"] = path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=5_000_000)
    parser.add_argument("--folder", type=Path, help="keep the databases here, and use them again")
    parser.add_argument("--seed-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for count in (options.records // 10, options.records):
            path = (options.folder or Path(scratch)) / f"{count}.sqlite3"
            if not path.exists():
                use(draft := path.with_suffix(".new"))
                seed(count)
                connection.close()
                draft.rename(path)
            use(path)
            if not options.seed_only:
                measure(count)


if __name__ == "__main__":
    main()
