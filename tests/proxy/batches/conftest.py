import pytest

from llmflow.core.db.queries import run_query
from proxy.batches import drafts
from proxy.batches.models import File
from tests.support.configuration import model, pool
from tests.support.files import batches, uploaded


@pytest.fixture
async def gateway(start_gateway, engine, monkeypatch):
    """With small parts, and the models "chat", also called "alias", and "other"."""
    monkeypatch.setattr(drafts, "PART_BYTES", 20_000)
    models = model(engine.url, extra='aliases = ["alias"]'), model(engine.url, name="other")
    return await start_gateway(
        pool(), *models, batches("max_lines = 150"), "limits { max_body_bytes = 50000 }"
    )


@pytest.fixture
def store(gateway):
    async def store(content, **options):
        file_id = await uploaded(gateway, content, **options)
        return await run_query(lambda: File.objects.get(pk=file_id))

    return store
