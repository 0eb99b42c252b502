"""Apportioning, Fair Tree, decay and the priority numbers."""

import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairshare import fairtree, priority
from fairshare.reservations import reservations
from fairshare.usage import DecayedUsage


@pytest.mark.parametrize(("capacity", "a", "b"), [(256, 208, 48), (16, 13, 3), (10, 8, 2), (1, 1, 0)])
def test_the_largest_remainder_gets_the_spare_slot(capacity, a, b):
    assert reservations({"a": 0.8125, "b": 0.1875}, capacity) == {"a": a, "b": b}


def test_three_thirds_are_the_whole_pool():
    assert reservations(dict.fromkeys("cba", 1 / 3), 10) == {"a": 4, "b": 3, "c": 3}


@given(st.lists(st.integers(0, 20), max_size=5), st.integers(0, 1000))
def test_each_is_within_a_slot_of_its_quota_and_the_unowned_part_stays_free(percents, capacity):
    shares = {str(number): Fraction(percent, 100) for number, percent in enumerate(percents)}
    slots = reservations(shares, capacity)
    assert sum(slots.values()) == sum(percents) * capacity // 100
    assert all(abs(slots[org] - share * capacity) < 1 for org, share in shares.items())


def test_a_level_is_share_over_usage():
    levels = fairtree.levels({"a": 0.5, "b": 0.25, "idle": 0.25}, {"a": 1, "b": 2, "guest": 1})
    assert levels == {"a": 2, "b": 0.5, "idle": math.inf, "guest": 0}


def test_ranks_are_dense_and_rounding_breaks_no_tie():
    assert fairtree.ranks({"a": 0.1 + 0.2, "b": 0.3, "c": math.inf, "d": 0}) == {
        "c": 0,
        "a": 1,
        "b": 1,
        "d": 2,
    }


def test_usage_halves_each_half_life_and_a_new_half_life_leaves_the_past_alone():
    usage = DecayedUsage(10)
    usage.charge("a", 8, 0)
    usage.charge("a", 4, 10)
    usage.set_half_life(100, 20)
    assert usage.totals(120) == {"a": 2}


def test_every_owner_comes_before_every_borrower():
    assert [priority.within_share(batch) for batch in (False, True)] == [0, 1]
    assert [priority.borrowing(rank, batch) for rank, batch in [(0, 0), (1, 1), (50, 1)]] == [10, 21, 101]
