import ipaddress

import pytest

from proxy.errors import ApiError
from proxy.limits.memory import KEYLESS_WEIGHT, REPORT_SECONDS, Account, Allotment, Stage, holder_at

ANN, ANNS_OTHER, BOB = (
    ("north", "nlp", "ann", "k1"),
    ("north", "nlp", "ann", "k2"),
    ("north", "nlp", "bob", "k3"),
)
SOUTH = ("south", "bio", "cy", "k4")


def at(address):
    return holder_at(ipaddress.ip_address(address))


class Books:
    def __init__(self):
        self.now, self.gone = 0, []
        self.account = Account(
            "the bound", lambda: 1000, lambda: ApiError(429, "full", ""), key_part=0.5, clock=lambda: self.now
        )

    def hold(self, holder, size, stage=Stage.ARRIVING):
        allotment = Allotment(self.account, holder, lambda error: self.gone.append(allotment))
        allotment.stage = stage
        allotment.resize(size)
        return allotment


@pytest.fixture
def books():
    return Books()


def test_a_key_is_refused_past_its_part_and_keeps_what_runs(books):
    running = [books.hold(ANN, 100, Stage.RUNNING) for _ in range(5)]
    with pytest.raises(ApiError):
        books.hold(ANN, 1)
    assert (books.gone, books.account.used) == ([], 500)
    running[0].close()
    assert books.hold(ANN, 100).size == 100


def test_more_keys_gain_a_person_nothing(books):
    anns = [books.hold((*ANN[:3], f"key-{number}"), 70) for number in range(10)]
    books.hold(BOB, 200)
    books.hold(SOUTH, 200)
    assert books.gone == anns[:2]


def test_the_organisation_that_holds_most_gives_way_however_many_people_it_has(books):
    north = [
        books.hold(("north", "nlp", f"p{number}", f"p{number}"), 100, Stage.RUNNING) for number in range(7)
    ]
    books.hold(SOUTH, 400)
    assert books.gone == north[:1]


def test_a_key_loses_what_has_cost_least_first(books):
    allotments = [books.hold(ANN, 100, stage) for stage in Stage]
    answer = books.hold(ANN, 400, Stage.ANSWERED)
    assert (books.gone, answer.size) == (allotments[:3], 400)


def test_the_keyless_share_one_part_and_go_before_those_with_a_key(books):
    for number in range(20):
        books.hold(at(f"127.0.0.{number}"), 50)
    assert books.account.used <= 500
    keyed = [books.hold(holder, 100, Stage.RUNNING) for holder in (ANN, ANNS_OTHER) * 4]
    assert not set(keyed) & set(books.gone)
    assert books.account.used - 800 >= 800 / KEYLESS_WEIGHT


def test_an_ipv6_network_is_one_address(books):
    flood = [books.hold(at(f"2001:db8::{number}"), 50) for number in range(1, 9)]
    books.hold(at("2001:db8:1::1"), 120)
    assert books.gone == flood[:1]


def test_an_allotment_that_cannot_give_way_is_passed_over(books):
    books.hold(ANN, 450).give_way = None
    with pytest.raises(ApiError):
        books.hold(ANN, 100)
    assert books.account.used == 450


async def test_a_flood_is_logged_in_bulk(books, caplog):
    for books.now in (0, 1, 2, REPORT_SECONDS, 5 * REPORT_SECONDS):
        for _ in range(100 * (books.now < REPORT_SECONDS)):
            with pytest.raises(ApiError):
                books.hold(ANN, 501)
        await books.account.report()
    assert caplog.messages == [
        f"{count} gave way to keep within the bound: {count} of key k1 (team nlp)" for count in (100, 200)
    ]
