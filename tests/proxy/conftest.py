import pytest


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("proxy.pipeline.retries.FIRST_DELAY_SECONDS", 0.001)
