"""The disk fills in the middle of a batch, as in tests/e2e/test_full_disk.py, and is then cleared."""

import contextlib
import resource

import openai
import pytest

from tests.e2e.batches.checks import check_charges, check_results
from tests.e2e.batches.site import Site, as_file, client_of, questions, submit, until
from tests.e2e.test_full_disk import limit_files, small_disk
from tests.support.clock import eventually
from tests.support.configuration import model, pool

pytestmark = pytest.mark.long

LINES = 400


@contextlib.contextmanager
def full_disk(served, is_mounted):
    filler = served.config_path.parent / "data/filler"
    if is_mounted:
        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(8 << 20))
    else:
        limit_files(served.process.pid)
    yield
    filler.unlink(missing_ok=True)
    if served.process.poll() is None:
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.parametrize("is_killed", [False, True], ids=["goes on", "killed while full"])
async def test_every_line_has_one_result_and_one_charge(is_killed, start_simulated, tmp_path):
    engine, asked = await start_simulated(allowance=0), questions("d", LINES)
    with (
        small_disk(tmp_path / "only/data") as is_mounted,
        Site(tmp_path, pool(capacity=8), model(engine.url)) as site,
    ):
        served = await site.start()
        key = served.new_key()
        async with client_of(served, key) as client:
            batch = await submit(client, as_file(asked))
            (await engine.generation(0)).release()
            await until(client, batch, lambda batch: batch.request_counts.completed)
            # Or the results might fit into room that SQLite has already.
            await eventually(lambda: site.query("PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)])
            with full_disk(served, is_mounted):
                engine.release()
                await eventually(lambda: "the disk is full" in served.log.read_text())
                with pytest.raises(openai.InternalServerError, match="no room for this file"):
                    await client.files.create(file=as_file(questions("e", 2000)), purpose="batch")
                assert (await client.batches.retrieve(batch.id)).status == "in_progress"
                if is_killed:
                    site.kill()
        async with client_of(await site.start() if is_killed else served, key) as client:
            check_charges(site, await check_results(client, batch, asked))
            assert [file.id async for file in client.files.list(purpose="batch")] == [batch.input_file_id]
        assert is_killed or len(engine.generations) == LINES, "answers were thrown away and made again"
