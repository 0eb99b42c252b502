"""Reads LiteLLM's tables, at one moment and without the right to write.

Rows come as JSON, so a column that an older version lacks is simply absent.
"""

import contextlib
import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from llmflow.core.config.postgres_dsn import connection_parameters
from llmflow.importers.sources import ImportFailed

Row = dict[str, Any]
Tables = dict[str, list[Row]]

MAX_ROWS = 200_000
CONNECT_SECONDS, QUERY_SECONDS = 10, 60
# Each table without its prefix, with the columns that every version of it has.
TABLES = {
    "VerificationToken": ("token", "models", "expires"),
    "UserTable": ("user_id",),
    "TeamTable": ("team_id", "models"),
    "TeamMembership": ("user_id", "team_id"),
    "OrganizationTable": ("organization_id",),
    "OrganizationMembership": ("user_id", "organization_id"),
    "ProjectTable": ("project_id",),
    "BudgetTable": ("budget_id",),
    "BudgetWindowSpend": ("entity_type", "entity_id", "window_duration"),
    "AccessGroupTable": ("access_group_id",),
    "ModelTable": ("id",),
    "ProxyModelTable": ("model_name",),
    "Config": ("param_name",),
}
# These are only looked through for what has no equivalent, so they are read only where they have a budget.
TABLES_WITH_BUDGETS = ("EndUserTable", "TagTable", "ModelAccessGroupBudgetTable")
# They hold secrets, and an import has no use for them.
_UNREAD_COLUMNS = ["password", "litellm_params", "key_name", "config"]
# LiteLLM's own driver takes these in the URL, and PostgreSQL's does not.
_PRISMA_OPTION = re.compile(
    r"(?<=[?&])(schema|connection_limit|pool_timeout|socket_timeout|pgbouncer|statement_cache_size|sslaccept"
    r"|max_idle_connection_lifetime|max_connection_lifetime)=([^&@]*)(?:&|$)"
)


def read_tables(url: str) -> Tables:
    # An installation on SQLite should not pay for loading the driver.
    import psycopg

    options = dict(_PRISMA_OPTION.findall(url))
    try:
        parameters: dict[str, Any] = connection_parameters(_PRISMA_OPTION.sub("", url).rstrip("?&"))
    except ValueError as error:
        raise ImportFailed(f"--database-url-file {error}") from None
    parameters.setdefault("connect_timeout", CONNECT_SECONDS)
    try:
        with psycopg.connect(**parameters) as connection:
            connection.read_only, connection.isolation_level = True, psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute(f"SET LOCAL statement_timeout = '{QUERY_SECONDS}s'")
            if schema := unquote(options.get("schema", "")):
                connection.execute("SELECT set_config('search_path', quote_ident(%s), true)", [schema])
            if not _exists(connection, "VerificationToken"):
                raise ImportFailed(
                    "that database is not LiteLLM's: it has no table LiteLLM_VerificationToken"
                )
            return {name: _rows(connection, name) for name in (*TABLES, *TABLES_WITH_BUDGETS)}
    except psycopg.Error as error:
        raise ImportFailed(f"cannot read LiteLLM's database: {str(error).strip().splitlines()[0]}") from None


def _exists(connection: Any, name: str) -> bool:
    return bool(connection.execute("SELECT to_regclass(%s)", [f'"LiteLLM_{name}"']).fetchone()[0])


def _rows(connection: Any, name: str) -> list[Row]:
    """Oldest first, so that of two with one name the same one keeps it each time."""
    if not _exists(connection, name):
        return []
    only = "" if name in TABLES else "WHERE to_jsonb(t) ->> 'budget_id' IS NOT NULL"
    query = f'SELECT (to_jsonb(t) - %s::text[])::text FROM "LiteLLM_{name}" t {only} LIMIT {MAX_ROWS + 1}'
    rows = [json.loads(text, parse_float=Decimal) for (text,) in connection.execute(query, [_UNREAD_COLUMNS])]
    if len(rows) > MAX_ROWS:
        raise ImportFailed(f"LiteLLM_{name} has more than {MAX_ROWS:,} rows")
    required = TABLES.get(name, ("budget_id",))
    if missing := [column for column in required if rows and column not in rows[0]]:
        raise ImportFailed(f"that database is not LiteLLM's: LiteLLM_{name} has no column {missing[0]}")
    return sorted(rows, key=lambda row: (row.get("created_at") or "", str(row[required[0]])))


def mapping(value: object) -> Row:
    return found if isinstance(found := _decoded(value), dict) else {}


def mappings(value: object) -> list[Row]:
    return [mapping(each) for each in found] if isinstance(found := _decoded(value), list) else []


def moment(value: str | None) -> datetime | None:
    """LiteLLM's times are UTC, and most do not say so."""
    if not value or value == "infinity":
        return None
    found = datetime.fromisoformat(value)
    return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)


def _decoded(value: object) -> object:
    """LiteLLM stores some JSON as a string within JSON."""
    with contextlib.suppress(ValueError):
        return json.loads(value, parse_float=Decimal) if isinstance(value, str) else value
    return None
