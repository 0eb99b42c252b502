import pytest

from proxy.errors import ApiError
from tests.proxy.endpoints.billing import requests
from tests.proxy.endpoints.billing.holds import Holds
from tests.proxy.endpoints.billing.real import check_bills
from tests.proxy.endpoints.billing.requests import (
    EMBEDDINGS,
    GENERATING,
    MESSAGES,
    POOLING,
    Requests,
    compact,
)

CASES = 150


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize("cap", ["", "max_output_tokens = 4"], ids=["uncapped", "capped"])
def test_the_bill_for_text_never_exceeds_the_hold(engine, cap):
    holds, random_requests = (
        Holds(engine, f"context_length = 32768\n{cap}"),
        Requests(engine + cap, longest=300),
    )
    for path in (*GENERATING, *POOLING):
        served = 0
        for number in range(CASES):
            raw = compact({"model": "chat", **random_requests.make(path)}).encode()
            try:
                holds.check(path, raw, as_chat=path == MESSAGES and number % 2 == 0)
                served += 1
            except ApiError as refusal:
                assert refusal.status == 400
        assert served > CASES / 2
    assert random_requests.used >= {*requests.GENERATING_FIELDS, *requests.POOLING_FIELDS}


@pytest.mark.long
def test_llamacpp_bills_no_more_than_its_model_says(tmp_path, llama_server):
    paths = [*GENERATING, EMBEDDINGS]
    statuses = check_bills(tmp_path, llama_server, "llamacpp", 1024, paths, cases=60)
    assert all(statuses[path, 200] >= 3 for path in paths), statuses
