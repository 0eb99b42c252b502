import pytest

from tests.support.batches import Valve, hurried_batches  # noqa: F401 - a fixture.
from tests.support.configuration import model, pool
from tests.support.files import batches
from tests.support.redis import running_redis


@pytest.fixture
def start(start_gateway, engine, hurried_batches):  # noqa: F811
    def start(*parts, capacity=4, queue="", settings="", chat=None, **options):
        served = chat or model(engine.url)
        # A refresh that was under way when a test moved the clock would seem to have failed.
        blocks = 'budget_refresh = "1h"', pool(capacity=capacity, extra=queue), served, batches(settings)
        return start_gateway(*blocks, *parts, **options)

    return start


@pytest.fixture
async def gateway(start):
    return await start()


@pytest.fixture
def valve(engine):
    engine.reply = Valve()
    return engine.reply


@pytest.fixture(params=["local", pytest.param("redis", marks=pytest.mark.long)])
def shared(request, tmp_path):
    if request.param == "local":
        yield ""
        return
    with running_redis(tmp_path / "redis") as server:
        yield server.hcl
