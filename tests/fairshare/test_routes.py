import json
import random
from collections import Counter

import pytest

from fairshare import routes
from fairshare.handover import Handover
from fairshare.routes import Routes
from fairshare.servers import ServerState
from fairshare.tickets import Ticket
from tests.fairshare.driver import Driver


def cluster(servers=4, slots=8):
    return Driver(capacity=servers * slots, servers={f"gpu{number}": slots for number in range(servers)})


def turn(driver, *conversation, **fields):
    """Runs one request to its end, and gives its server."""
    ticket = driver.send("a", conversation=conversation, **fields)
    driver.finish(ticket)
    return ticket.last_server


def ticket_of(path, conversation):
    org, team, person = path
    return Ticket(org=org, team=team, person=person, servers=(), conversation=[conversation])


def test_new_conversations_take_idle_servers_in_turn_and_return_to_them():
    driver = cluster()
    homes = {name: turn(driver, name) for name in "abcdefgh"}
    assert set(Counter(homes.values()).values()) == {2}
    assert {name: turn(driver, name) for name in "hcafbedg"} == homes


def test_a_conversation_is_found_by_a_key_that_it_had_before():
    driver = cluster()
    home = turn(driver, "short")
    assert turn(driver, "longer", "unseen", "short") == turn(driver, "longest", "longer") == home


def test_a_conversation_stays_on_a_busier_server_until_that_is_well_above_the_mean():
    driver = cluster()
    home = turn(driver, "talk")
    driver.flood(2, "a", servers=[home])
    assert turn(driver, "talk") == home
    busy = driver.flood(1, "a", servers=[home])
    assert (moved := turn(driver, "talk")) != home
    driver.finish(*busy)
    assert turn(driver, "talk") == moved


@pytest.mark.parametrize("obstacle", ["full", "down"])
def test_a_conversation_never_waits_for_its_server(obstacle):
    driver = cluster(servers=2, slots=1)
    home = turn(driver, "talk")
    driver.send("a", servers=[home]) if obstacle == "full" else driver.set_state(home, ServerState.DOWN)
    assert turn(driver, "talk") not in ("", home)


def test_a_retry_elsewhere_does_not_move_its_conversation():
    driver = cluster()
    home = turn(driver, "talk")
    assert turn(driver, "talk", avoid=[home]) != home == turn(driver, "talk")


def test_one_hot_conversation_spreads_over_all_servers():
    driver = cluster(servers=8, slots=64)
    served = Counter(ticket.last_server for ticket in driver.flood(32, "a", conversation=["hot"]))
    for _ in range(800):
        driver.turn_over()
        served[driver.send("a", conversation=["hot"]).last_server] += 1
    assert len(served) == 8
    assert max(served.values()) <= 1.4 * served.total() / 8


def test_a_paused_stream_returns_to_the_server_that_has_its_answer_however_busy():
    driver = cluster()
    (stream,) = driver.streams(1, "a")
    driver.flood(7, "a", servers=[home := stream.last_server])
    driver.pause(stream)
    assert driver.running[stream].server == home


@pytest.mark.parametrize("seed", range(5))
def test_routing_never_changes_whose_turn_it_is(seed):
    def order_of_service(has_conversations):
        driver, chance, tickets, order = cluster(slots=2), random.Random(seed), [], []
        for _ in range(300):
            driver.now += 0.01
            org, person, name = chance.choice("ab"), chance.choice("pqr"), chance.choice("uvwxyz")
            if driver.running and chance.random() < 0.4:
                driver.finish(chance.choice(list(driver.running)))
            else:
                tickets.append(driver.send(org, person=person, conversation=[name] * has_conversations))
            order.append([tickets.index(ticket) for ticket in driver.running])
        assert sum(bool(ticket.waited_for) for ticket in tickets) > 10
        return order

    assert order_of_service(True) == order_of_service(False)


@pytest.mark.parametrize(
    "flooder",
    [lambda n: ("a", "lab", "two"), lambda n: ("a", "web", str(n)), lambda n: ("b", str(n), str(n))],
    ids=["person", "team", "organisation"],
)
def test_a_flood_of_conversations_pushes_out_only_its_senders_own(monkeypatch, flooder):
    monkeypatch.setattr(routes, "ROUTES_PER_PERSON", 20)
    monkeypatch.setattr(routes, "REMEMBERED_ROUTES", 50)
    monkeypatch.setattr(routes, "HANDOVER_ROUTES", 10)
    table, successor = Routes(), Routes()
    quiet = [ticket_of(("a", "lab", "one"), str(number)) for number in range(5)]
    for ticket in [*quiet, *(ticket_of(flooder(number), str(number)) for number in range(500))]:
        table.note(ticket, "gpu")
    successor.restore(table.latest())
    assert (len(table) <= 50, len(successor)) == (True, 10)
    assert [table.server_of(ticket) for ticket in quiet] == ["gpu"] * 5
    assert [successor.server_of(ticket) for ticket in quiet] == ["gpu"] * 5


def test_a_new_scheduler_goes_on_with_the_routes():
    driver, successor = cluster(), cluster()
    homes = {name: turn(driver, name) for name in "abcd"}
    successor.call("restore", Handover(*json.loads(json.dumps(driver.scheduler.handover(0)))))
    assert {name: turn(successor, name) for name in "dcba"} == homes
