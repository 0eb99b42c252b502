"""Sends random requests through `serve` to a real engine. Compares each bill with its model and its hold."""

import time
from collections import Counter

import httpx

from tests.proxy.endpoints.billing.holds import Holds
from tests.proxy.endpoints.billing.requests import Requests, compact
from tests.support.configuration import MASTER_KEY, model, pool
from tests.support.serve import serving


def check_bills(folder, url, engine, context, paths, cases, seed=1):
    """Returns the number of requests by path and status. Those with 200 were billed, and checked."""
    settings = f"context_length = {context}\nmax_output_tokens = 6"
    holds, requests, statuses, answered = Holds(engine, settings), Requests(seed), Counter(), {}
    with (
        serving(folder, pool(capacity=8), model(url, engine=engine, extra=settings)) as served,
        httpx.Client(base_url=served.url, timeout=120, trust_env=False) as client,
    ):
        key = served.admin("POST", "keys", {"team": "nlp", "name": "random"}).json()["key"]
        for number in range(cases):
            path = paths[number % len(paths)]
            raw = compact({"model": "chat", **requests.make(path)}).encode()
            reply = client.post(path, content=raw, headers={"authorization": f"Bearer {key}"})
            statuses[path, reply.status_code] += 1
            if reply.status_code == 200:
                answered[reply.headers["x-request-id"]] = path, raw
        for request_id, (path, raw) in answered.items():
            (most, hold), bill = holds.check(path, raw), _record(client, request_id)
            assert 0 < round(float(bill["gpu_hours"]) * 10**9) <= hold, (bill, hold, raw)
            # An estimate is the gateway's own, and says nothing of the model.
            if not bill["estimated"]:
                assert bill["prompt_tokens"] <= most.prompt, (bill, most, raw)
                assert bill["completion_tokens"] <= most.completion, (bill, most, raw)
    return statuses


def _record(client, request_id):
    """The last records may still be in the spool."""
    for _ in range(100):
        reply = client.get(f"/admin/requests/{request_id}", headers={"authorization": f"Bearer {MASTER_KEY}"})
        if reply.is_success:
            break
        time.sleep(0.2)
    return reply.raise_for_status().json()
