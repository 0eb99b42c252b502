"""Removes what was deleted or overwritten from the places where the database still keeps it."""

import math
import shutil
import time
from pathlib import Path

from django.db import OperationalError, connection

# SQLite builds a new copy, and passes that through the `-wal` file.
COPIES_NEEDED = 2
CHECKPOINT_SECONDS, CHECKPOINT_PAUSE_SECONDS = 120, 0.2


class Rebuilds:
    """A block, inside which this process keeps all writers from the database on purpose."""

    def __init__(self) -> None:
        self._ended_at = -math.inf

    def __enter__(self) -> None:
        self._ended_at = math.inf

    def __exit__(self, *exception: object) -> None:
        self._ended_at = time.monotonic()

    def seconds_since_last(self) -> float:
        """Zero during one."""
        return max(0, time.monotonic() - self._ended_at)


rebuilds = Rebuilds()


def drop_deleted_text() -> None:
    """Call it outside any transaction. Raises `OperationalError`."""
    with connection.cursor() as cursor:
        if connection.vendor != "sqlite":
            # The planner's statistics hold sample values, and a query can read them.
            cursor.execute("ANALYZE")
            return
        path = Path(connection.settings_dict["NAME"])
        if shutil.disk_usage(path).free < COPIES_NEEDED * path.stat().st_size:
            raise OperationalError(f"rebuilding {path} needs free space of twice its size")
        # `secure_delete` would not do: it misses what was freed earlier, and copies left by moving rows.
        with rebuilds:
            cursor.execute("VACUUM")
            # The writers that waited start checkpoints of their own, and SQLite does not wait for those.
            give_up_at = time.monotonic() + CHECKPOINT_SECONDS
            while cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > give_up_at:
                    raise OperationalError("a long read kept the write-ahead log from being emptied")
                time.sleep(CHECKPOINT_PAUSE_SECONDS)
