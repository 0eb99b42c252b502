"""One result and one charge for each line."""

from tests.e2e.batches.site import answer_to, has_ended, lines_of, until
from tests.support.installation import OUTPUT_PRICE, PROMPT_PRICE


async def check_results(client, batch, asked):
    """Waits for the batch, which must answer each of `questions` once. Gives each request's cost."""
    batch = await until(client, batch, has_ended)
    counts = batch.request_counts
    assert (batch.status, counts.total, counts.completed, counts.failed, batch.error_file_id) == (
        ("completed", len(asked), len(asked), 0, None)
    ), batch.error_file_id and (await lines_of(client, batch.error_file_id))[:3]
    lines = await lines_of(client, batch.output_file_id)
    answers = [(line["custom_id"], line["response"]["body"]["choices"][0]["message"]) for line in lines]
    assert sorted((name, message["content"]) for name, message in answers) == [
        (name, answer_to(name)) for name in sorted(asked)
    ]
    usages = {line["response"]["request_id"]: line["response"]["body"]["usage"] for line in lines}
    assert len(usages) == len(asked)
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == tuple(
        sum(usage[name] for usage in usages.values()) for name in ("prompt_tokens", "completion_tokens")
    )
    return {request_id: cost_of(usage) for request_id, usage in usages.items()}


def cost_of(usage):
    return usage["prompt_tokens"] * PROMPT_PRICE + usage["completion_tokens"] * OUTPUT_PRICE


def check_charges(site, charges):
    """These are all that was charged, by request ID, and every sum counts each of them once."""
    assert dict(site.query("SELECT id, cost FROM budgets_usagerecord WHERE cost <> 0")) == charges
    sums = [
        *(f"scopespend WHERE scope LIKE '{kind}:%'" for kind in ("org", "team", "key")),
        *(f"rollup WHERE span = '{span}'" for span in ("hour", "day", "month")),
    ]
    for rows in sums:
        assert site.query(f"SELECT sum(cost) FROM budgets_{rows}") == [(sum(charges.values()),)], rows
