"""A waiting request in a gateway that has not been started, for tests of who may see and cancel it."""

from types import SimpleNamespace

import pytest

from accounts.callers import caller_with
from llmflow.core import config
from proxy import runtime
from proxy.gateway import Gateway
from proxy.pipeline.running import new_record


@pytest.fixture
def idle_gateway(monkeypatch, tmp_path):
    """Enough for a view that reads the live state."""
    monkeypatch.setattr(runtime, "running", Gateway(config.current(), tmp_path / "data"))


def hold_open(request_id, key):
    """It stays open. Gives the list of the errors with which it has been stopped."""
    gateway, caller, stops = runtime.gateway(), caller_with(key), []
    record = new_record(caller, request_id, "chat")
    record.model, record.sequences = "chat", 1
    request = SimpleNamespace(id=request_id, arrived_at=gateway.clock())
    progress = SimpleNamespace(record=record, prepared=SimpleNamespace(batch=False), bill_so_far=lambda: None)
    open_requests = gateway.open_requests
    open_requests.watch(caller, request, progress, open_requests.changes.count, stops.append).__enter__()
    return stops
