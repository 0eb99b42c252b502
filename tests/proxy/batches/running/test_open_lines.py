"""A batch's lines among the open requests."""

from tests.support.batches import requests, submit
from tests.support.clock import eventually


async def test_a_line_is_listed_and_cancelling_it_fails_that_line_alone(gateway, engine, valve):
    batch = await submit(gateway, requests(3))
    await eventually(lambda: engine.running == 3)
    first, *_ = listed = (await gateway.admin("GET", "running")).json()["data"]
    assert [(each["state"], each["batch"]) for each in listed] == [("running", True)] * 3
    assert (await gateway.admin("DELETE", f"running/{first['id']}")).status == 204
    await eventually(lambda: engine.cancelled)
    valve.let()
    (failed,) = await batch.lines("error")
    assert failed["response"]["body"]["error"]["code"] == "request_cancelled"
    assert len(await batch.lines("output")) == 2 and len(engine.received) == 3
    (billed,) = [record for record in await gateway.records() if record.id == first["id"]]
    assert billed.outcome == "aborted" and billed.cost
