"""What a model costs when the file leaves prices out, or sets them to 0."""

import re

import pytest

from budgets.money import Tokens, cost_of, rests_on_default_price
from llmflow.core.config import loads
from tests.support.configuration import BASE, model, pool
from tests.support.usage import put_budget

FREE = "cost {\ninput_per_mtok = 0\noutput_per_mtok = 0\n}"


def priced(cost, url="http://engine.example", **options):
    return re.sub(r"cost \{.*?\}", cost, model(url, **options), flags=re.DOTALL)


@pytest.mark.parametrize(
    ("cost", "tokens", "expected", "is_estimate"),
    [
        ("", Tokens(100, 10, 40), 110_000, True),
        ("cost { output_per_mtok = 3 }", Tokens(100, 10), 130_000, True),
        ("cost { input_per_mtok = 2 }", Tokens(100, 10), 210_000, True),
        ("cost { input_per_mtok = 2 }", Tokens(100), 200_000, False),
        ("cost { input_per_mtok = 2 }", Tokens(100, 0, 40), 120_000, False),
        (FREE, Tokens(100, 10, 40), 0, False),
    ],
)
def test_a_price_that_is_left_out_has_a_default_and_makes_an_estimate(cost, tokens, expected, is_estimate):
    prices = loads(BASE + pool() + priced(cost)).models["chat"].cost
    assert (cost_of(tokens, prices), rests_on_default_price(tokens, prices)) == (expected, is_estimate)


async def test_a_model_with_no_cost_spends_a_budget(start_gateway, engine):
    gateway = await start_gateway(pool(), priced("", engine.url))
    await put_budget(gateway, 0.000001)
    assert [(await gateway.chat()).status for _ in range(2)] == [200, 429]
    served, _ = await gateway.records()
    assert (served.cost, served.estimated) == ((served.prompt_tokens + served.completion_tokens) * 1000, True)


def test_a_budget_that_only_free_models_could_spend_is_refused(master, configure):
    def put(max_cost, **fields):
        terms = {"kind": "team", "name": "nlp", "period": "month", "max_cost": max_cost, **fields}
        return master.put("/admin/budgets", terms, format="json")

    configure(pool(), priced(FREE))
    assert b"every model that it covers is free" in put(1).content
    assert [put(1, kind="org", name="north").status_code, put(0).status_code] == [400, 200]
    configure(pool(), priced(FREE), priced("", name="large"))
    assert [put(1).status_code, put(1, model="chat").status_code] == [200, 400]
    master.put("/admin/teams/nlp/models", {"models": ["chat"]}, format="json")
    assert [put(1).status_code, put(1, name="chem").status_code] == [400, 200]
