import asyncio
import threading

import pytest

from llmflow.core.db import compaction, queries


@pytest.mark.django_db(transaction=True)
async def test_a_read_does_not_queue_behind_the_writers_that_a_rebuild_holds_up():
    rebuilt = threading.Event()
    with compaction.rebuilds:
        writers = asyncio.gather(*(queries.run_query(rebuilt.wait) for _ in range(2 * queries.THREADS)))
        await asyncio.sleep(0)
        try:
            assert await queries.run_query(lambda: "read") == "read"
        finally:
            rebuilt.set()
    await writers
