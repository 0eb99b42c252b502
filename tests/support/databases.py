"""An installation whose commands run in this process, on a database and a `data_dir` of its own."""

import contextlib
import io

import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test import override_settings

from llmflow.core import config, secret_key
from llmflow.core.data_dir import prepare_data_dir
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import using_database
from tests.support.configuration import write_config

POSTGRES = 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}'

_templates = {}


def command(*arguments):
    """Returns what it printed as its result."""
    connection.close()
    call_command(*map(str, arguments), stdout=(result := io.StringIO()), stderr=io.StringIO())
    return result.getvalue().strip()


def migrate():
    """Migrating takes seconds, so only the first database of each kind is migrated. The rest are copies."""
    is_first = connection.vendor not in _templates
    if is_first:
        command("migrate")
    connection.close()
    name = connection.settings_dict["NAME"]
    if connection.vendor == "sqlite":
        name.write_bytes(_templates.setdefault("sqlite", name.read_bytes()))
        return
    template = _templates.setdefault("postgresql", f"{name}_0")
    with using_database(connection.settings_dict | {"NAME": "postgres"}), connection.cursor() as cursor:
        if is_first:
            cursor.execute(f"CREATE DATABASE {template} TEMPLATE {name}")
        else:
            cursor.execute(f"DROP DATABASE {name}")
            cursor.execute(f"CREATE DATABASE {name} TEMPLATE {template}")


def restart():
    """Reads the secret key as a new process would."""
    settings.SECRET_KEY = secret_key.for_settings(config.current(), settings.DATA_DIR)


@pytest.fixture(params=["sqlite", "postgres"])
def vendor(request):
    return request.param


@pytest.fixture
def install(request, tmp_path, django_db_blocker):
    """Each call ends the installation before it, and begins an empty one. Returns its `data_dir`."""
    with django_db_blocker.unblock(), contextlib.ExitStack() as stack:

        def begin(vendor, *parts, name="first"):
            stack.close()
            path = write_config(tmp_path / name, *parts, POSTGRES if vendor == "postgres" else "")
            if vendor == "postgres":
                (path.parent / "dsn").write_text(request.getfixturevalue("postgres").new_database())
            active = config.activate(config.load(path))
            folder = prepare_data_dir(active)
            key = secret_key.for_settings(active, folder)
            stack.enter_context(override_settings(DATA_DIR=folder, SECRET_KEY=key))
            stack.enter_context(using_database(db_settings.database(active, folder)))
            return folder

        yield begin
