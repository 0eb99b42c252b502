import pytest

from proxy.http import refusal_pace
from proxy.http.refusal_pace import AT_ONCE, MAX_WAIT_SECONDS, PER_SECOND, RefusalPace
from tests.support.clock import Clock


def test_a_flood_is_spread_out_within_a_bound_and_delays_nobody_else():
    pace = RefusalPace(clock := Clock())
    clock.advance(10)
    waits = [pace.seconds_for("flood") for _ in range(5000)]
    assert set(waits[:AT_ONCE]) == {0}
    assert waits[AT_ONCE + PER_SECOND] == pytest.approx(1)
    assert max(waits) == pytest.approx(MAX_WAIT_SECONDS)
    assert pace.seconds_for("neighbour") == 0
    clock.advance(MAX_WAIT_SECONDS + 1)
    assert pace.seconds_for("flood") == 0


async def test_refusals_count_by_person_or_else_by_network_and_answers_do_not(gateway, monkeypatch):
    senders = []
    monkeypatch.setattr(refusal_pace.pace, "seconds_for", lambda sender: senders.append(sender) or 0)
    replies = [await gateway.chat(**fields) for fields in ({}, {"model": "absent"}, {"key": "llmf-wrong"})]
    assert [reply.status for reply in replies] == [200, 404, 401]
    assert [sender[:2] for sender in senders] == [("north", "nlp"), ("", "127.0.0.1")]
