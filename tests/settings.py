"""The product's settings on a throwaway SQLite, or on the PostgreSQL that LLMFLOW_TEST_DATABASE names."""

import os

from llmflow.core import config
from llmflow.core.config.schema import Config, Store
from llmflow.core.db import settings as db_settings

config.activate(Config(store=Store(kind="memory")))

from llmflow.settings import *  # noqa: E402, F403
from llmflow.settings import DATA_DIR, DATABASES, REST_FRAMEWORK  # noqa: E402

REST_FRAMEWORK["TEST_REQUEST_DEFAULT_FORMAT"] = "json"

if url := os.environ.get("LLMFLOW_TEST_DATABASE"):
    DATABASES["default"] = db_settings.postgres(url)
else:
    # A file, because the gateway queries from several threads; unsynced, because it is thrown away.
    DATABASES["default"]["TEST"] = {"NAME": DATA_DIR / "test.sqlite3"}
    DATABASES["default"]["OPTIONS"]["init_command"] += "; PRAGMA synchronous=OFF"
