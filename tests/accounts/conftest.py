import pytest

from llmflow.core import config
from proxy import runtime
from proxy.gateway import Gateway
from tests.support.vault import vault, vault_server  # noqa: F401


@pytest.fixture
def idle_gateway(monkeypatch, tmp_path):
    """Enough for a view that reads the live state."""
    monkeypatch.setattr(runtime, "running", Gateway(config.current(), tmp_path / "data"))
