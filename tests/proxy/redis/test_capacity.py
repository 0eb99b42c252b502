"""A pool that sets no capacity, on several replicas."""

import time
from fractions import Fraction

from proxy.engines.capacity import LongRequest
from proxy.engines.catalogue import Catalogue
from tests.proxy.redis.test_queue import SERVER, Replica, caught_up
from tests.support.configuration import model


async def test_replicas_that_measure_differently_report_one_capacity_and_keep_to_max_active(join, configure):
    config = configure('pool "main" { reclaim_after = "1h" }', model(SERVER, upstream="max_active = 8"))
    both = [await join(lambda client: Replica(client, config, time.monotonic)) for _ in range(2)]
    for replica, tokens in zip(both, (1000, 2000), strict=True):
        replica.cluster.servers[SERVER].capacity.kv_tokens = 8000
        replica.queue.follow_long_requests([LongRequest(Fraction(1), tokens)])
    for replica in both * 5:
        replica.send("north")
    await caught_up(*both)
    for snapshot in (replica.queue.snapshot() for replica in both):
        assert (snapshot.capacity, snapshot.servers[SERVER].capacity) == (4, 4)
        assert (snapshot.orgs["north"].reserved, snapshot.held, snapshot.waiting) == (3, 8, 2)

    empty = configure('pool "main" {}')
    for replica in both:
        replica.dispatcher.configure(Catalogue.of(empty), empty)
    await caught_up(*both)
    assert [(r.queue.snapshot().capacity, r.queue.snapshot().servers) for r in both] == [(0, {})] * 2
    for replica in both:
        replica.queue.stop_timer()
