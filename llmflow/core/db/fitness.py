"""What would keep the gateway from working on a PostgreSQL database that it can connect to."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db import connection


def missing_rights(*, to_migrate: bool) -> Iterator[str]:
    """Each ends with what to do."""
    if connection.vendor != "postgresql":
        return
    role, schema, read_only = _row(
        "SELECT quote_ident(current_user), current_schema(), current_setting('transaction_read_only')"
    )
    if read_only == "on":
        yield "it is a standby or is set to read only; name the primary in store.dsn_file"
    elif schema is None:
        yield f"the role {role} may use no schema in its search_path; GRANT USAGE, CREATE on one"
    elif to_migrate and not _row("SELECT has_schema_privilege(current_schema(), 'CREATE')")[0]:
        yield (
            f"the role {role} lacks the right CREATE on the schema {schema}; "
            f"run GRANT CREATE ON SCHEMA {schema} TO {role}, or make it the database's owner"
        )
    elif table := _first_table("NOT pg_has_role(relowner, 'USAGE')" if to_migrate else _CANNOT_WRITE):
        lack = "does not own" if to_migrate else "may not read and write"
        yield f"the role {role} {lack} the table {table}; make it the owner of llmflow's tables"


def wrong_settings() -> Iterator[str]:
    if connection.vendor != "postgresql":
        return
    if (encoding := _row("SHOW server_encoding")[0]) != "UTF8":
        yield (
            f"its encoding is {encoding}, which cannot hold every name; "
            "use a database made with ENCODING 'UTF8' TEMPLATE template0"
        )
    # psycopg reads times and durations in these styles only.
    for name, needed in (("DateStyle", "ISO"), ("IntervalStyle", "postgres")):
        if (style := _row(f"SHOW {name}")[0]).partition(",")[0] != needed:
            yield f"its {name} is {style}; run ALTER ROLE CURRENT_USER SET {name} = {needed}"


# Given a list, has_table_privilege is content with any one of them.
_CANNOT_WRITE = " OR ".join(
    f"NOT has_table_privilege(oid, '{right}')" for right in ("SELECT", "INSERT", "UPDATE", "DELETE")
)


def _first_table(condition: str) -> Any:
    ours = ["django_migrations", *(model._meta.db_table for model in apps.get_models())]
    visible = "relname = ANY(%s) AND pg_table_is_visible(oid)"
    return _row(f"SELECT min(relname::text) FROM pg_class WHERE {visible} AND ({condition})", [ours])[0]


def _row(query: str, parameters: list[Any] | None = None) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)
        return cursor.fetchone()
