"""SQL that fills SQLite's ledger with made-up records, and sums their rollups from them."""

from budgets.models import UsageRecord
from budgets.models.usage import DIMENSIONS, SUMS, TEAM_DIMENSIONS

USUAL = {
    "id": "printf('req_%032d', i)",
    "answer_id": "printf('chatcmpl-req_%032d', i)",
    "pool": "'main'",
    "tags": "''",
    "outcome": "'completed'",
    "prompt_tokens": "h % 2000",
    "completion_tokens": "h % 499",
    "cost": "h % 2000 * 20 + h % 499 * 200",
    "count": "1",
    "currency": "''",
    "grant": "''",
    "waited_for": "''",
}
SCOPES = [
    "'org:' || org",
    "'team:' || team",
    "'project:' || team || '/' || project",
    "'user:' || team || '/' || user_id",
    "'key:' || key",
]
STARTS = {"hour": "%Y-%m-%d %H:00:00", "day": "%Y-%m-%d 00:00:00", "month": "%Y-%m-01 00:00:00"}


def fill_ledger(connection, count, k, columns):
    """The columns are SQL for request `i`. They may use a random number `h`, and `k`, which is SQL too."""
    with connection.cursor() as cursor:
        for setting in ("journal_mode=OFF", "cache_size=-400000"):
            cursor.execute(f"PRAGMA {setting}")
        for statement in _statements(count, k, columns):
            cursor.execute(statement)


def _statements(count, k, columns):
    columns = {field.column: "0" for field in UsageRecord._meta.fields} | USUAL | columns
    columns["day"] = f"date({columns['finished_at']})"
    yield f"""
        WITH RECURSIVE n(i, h) AS (
            SELECT 0, 1 UNION ALL SELECT i + 1, h * 48271 % 2147483647 FROM n WHERE i + 1 < {count}
        )
        INSERT INTO budgets_usagerecord ({_quoted(columns)})
        SELECT {", ".join(columns.values())} FROM (SELECT i, h, {k} AS k FROM n)"""
    from_records = "count(*), 0, 0, 0, sum(prompt_tokens), sum(completion_tokens), 0, sum(cost)"
    yield _roll_up("rollup", DIMENSIONS, "hour", "finished_at", "usagerecord", from_records)
    yield _roll_up("rollup", DIMENSIONS, "day", "start", "rollup WHERE span = 'hour'")
    yield _roll_up("rollup", DIMENSIONS, "month", "start", "rollup WHERE span = 'day'")
    for span in STARTS:
        yield _roll_up("teamrollup", TEAM_DIMENSIONS, span, "start", f"rollup WHERE span = '{span}'")
    for scope in SCOPES:
        yield f"""INSERT INTO budgets_scopespend (scope, day, model, "grant", cost)
            SELECT {scope}, day, model, '', sum(cost)
            FROM budgets_rollup WHERE span = 'day' GROUP BY 1, 2, 3"""


def _roll_up(table, dimensions, span, time, source, sums=None):
    names, sums = _quoted(dimensions), sums or ", ".join(f"sum({name})" for name in SUMS)
    values = names.replace('"day"', "strftime('%Y-%m-01', day)") if span == "month" else names
    return f"""INSERT INTO budgets_{table} (start, span, {names}, {", ".join(SUMS)})
        SELECT strftime('{STARTS[span]}', {time}), '{span}', {values}, {sums}
        FROM budgets_{source} GROUP BY 1, {values}"""


def _quoted(columns):
    return ", ".join(f'"{column}"' for column in columns)
