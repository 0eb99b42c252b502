import time

from proxy import runtime
from proxy.gateway import Gateway
from tests.llmflow.console.conftest import SETTINGS
from tests.llmflow.console.test_permissions import ROWS, fill, world  # noqa: F401


def test_every_page_opens_without_redis(world, configure, tmp_path, monkeypatch):  # noqa: F811
    # Nothing starts the gateway, so it has no connection, as when Redis is down.
    (tmp_path / "redis.url").write_text("redis://redis.example")
    active = configure(*SETTINGS, 'redis { url_file = "redis.url" }')
    monkeypatch.setattr(runtime, "running", Gateway(active, tmp_path / "other", time.monotonic))
    admin = world.visit("proxy_admin")
    assert [row.path for row in ROWS if admin.get(fill(row.path, world)).status_code >= 500] == []
    assert "Redis cannot be reached" in admin.get("").text
