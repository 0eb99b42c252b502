import pytest
from django.utils import timezone

from proxy.batches.models import Batch
from proxy.batches.running import leases
from tests.support.accounts import make_key


def batch_of(key):
    return Batch.objects.create(team=key.team, key=key, expires_at=timezone.now(), sealed_with="none")


def test_a_batch_is_taken_over_when_its_lease_ends_and_its_holder_can_then_write_nothing(cast, time_machine):
    time_machine.move_to(timezone.now(), tick=False)
    batch = batch_of(make_key()[0])
    (held,) = leases.claim("one", [])
    time_machine.shift(leases.LEASE_SECONDS - 1)
    leases.renew({held: {}})
    time_machine.shift(leases.LEASE_SECONDS - 1)
    assert leases.claim("two", []) == []
    time_machine.shift(1)
    assert leases.claim("two", []) == [batch]
    leases.give_up(held)
    assert leases.claim("one", []) == []
    with pytest.raises(leases.Deposed):
        leases.lock(held)


def test_a_senders_batches_stay_on_one_replica(cast):
    key, other_key = make_key()[0], make_key()[0]
    first = batch_of(key)
    assert leases.claim("one", []) == [first]
    second, others = batch_of(key), batch_of(other_key)
    assert leases.claim("two", []) == [others]
    assert leases.claim("one", [first.pk]) == [second]
