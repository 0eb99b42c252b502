"""What one scheduler call costs as the queue grows: medians, in microseconds.

Each is the lowest of several passes over all the sizes, so that a slow spell does not bend the curve.
"""

import random
import statistics
import time

from fairshare.scheduler import Scheduler
from fairshare.settings import Settings
from fairshare.tickets import Ticket

ORGS, TEAMS, PEOPLE, CAPACITY, ROUNDS = 10, 500, 4, 256, 2000
WAITERS, PASSES = (10, 100, 1000, 10_000), 5
SERVERS = {"one": CAPACITY // 2, "two": CAPACITY // 2}
chance = random.Random(1)


def ticket():
    team = chance.randrange(TEAMS)
    return Ticket(org=str(team % ORGS), team=str(team), person=str(chance.randrange(PEOPLE)), servers=SERVERS)


def scheduler(queue_size):
    shares = {str(org): 1 / ORGS for org in range(ORGS)}
    return Scheduler(Settings(capacity=CAPACITY, shares=shares, servers=SERVERS, queue_size=queue_size), 0)


def timed(samples, call, subject):
    started = time.perf_counter()
    decisions = call(subject, started / 1e9)
    samples.append((time.perf_counter() - started) * 1e6)
    return decisions


def take(tickets):
    return tickets.pop(chance.randrange(len(tickets)))


def contended(waiters):
    pool = scheduler(waiters + 1)
    tickets = [ticket() for _ in range(CAPACITY + waiters)]
    running = [decision.ticket for one in tickets for decision in pool.submit(one, 0)]
    waiting = tickets[CAPACITY:]
    enqueue, dispatch, cancel, shed = samples = [], [], [], []
    for _ in range(ROUNDS):
        waiting += [ticket(), ticket(), ticket()]
        timed(enqueue, pool.submit, waiting[-3])
        (refusal,) = timed(shed, pool.submit, waiting[-2])
        waiting.remove(refusal.ticket)
        last = waiting.pop()
        timed(cancel, pool.finish, take(waiting))
        waiting.append(last)
        timed([], pool.submit, last)
        (started,) = timed(dispatch, pool.finish, take(running))
        waiting.remove(started.ticket)
        running.append(started.ticket)
    return list(map(statistics.median, samples))


def uncontended():
    pool, samples = scheduler(0), []
    for _ in range(ROUNDS):
        timed(samples, lambda one, now: (pool.submit(one, now), pool.finish(one, now)), ticket())
    return statistics.median(samples)


if __name__ == "__main__":
    passes = [(uncontended(), {waiters: contended(waiters) for waiters in WAITERS}) for _ in range(PASSES)]
    print(f"submit and finish with nobody waiting: {min(alone for alone, _ in passes):.0f} µs\n")
    print("| Waiters | Enqueue | Finish and dispatch | Cancel | Enqueue and shed |\n|---|---|---|---|---|")
    for waiters in WAITERS:
        lowest = map(min, *(rows[waiters] for _, rows in passes))
        print(f"| {waiters:,} |", " | ".join(f"{median:.0f}" for median in lowest), "|")
