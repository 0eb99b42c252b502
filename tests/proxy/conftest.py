import pytest


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("proxy.pipeline.attempts.FIRST_PAUSE_SECONDS", 0.001)
