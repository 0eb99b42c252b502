"""Slots over time: what each organisation was due and got, and its one-minute average."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

# The time constant of the moving average, as in a Unix load average.
AVERAGE_SECONDS = 60.0


@dataclass(slots=True)
class SlotSeconds:
    # Its reservation, or what it held and queued if that was less.
    entitled: float = 0.0
    # All that it held, the borrowed part included.
    received: float = 0.0
    # The part of its reservation that others used.
    lent: float = 0.0
    # What it held beyond its reservation.
    borrowed: float = 0.0


@dataclass(slots=True)
class _Account:
    reserved: int = 0
    held: int = 0
    waiting: int = 0
    average: float = 0.0
    since: float = 0.0
    lending_then: float = 0.0
    totals: SlotSeconds = field(default_factory=SlotSeconds)


class Entitlements:
    """Borrowed slots are taken to come evenly from all slots that no owner is using.

    `_lending` integrates the fraction of those that is lent, so an event updates one account only.
    """

    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._capacity = self._owned = self._borrowed = 0
        self._lending = self._since = 0.0

    def configure(self, reserved: Mapping[str, int], capacity: int, now: float) -> None:
        for org in {**self._accounts, **reserved}:
            self._settle(org, now).reserved = reserved.get(org, 0)
        self._capacity = capacity
        self._owned = sum(min(account.held, account.reserved) for account in self._accounts.values())
        self._borrowed = sum(account.held for account in self._accounts.values()) - self._owned

    def record(self, org: str, held: int, waiting: int, now: float) -> None:
        account = self._settle(org, now)
        owned = min(held, account.reserved) - min(account.held, account.reserved)
        self._owned += owned
        self._borrowed += held - account.held - owned
        account.held, account.waiting = held, waiting

    def average(self, org: str, now: float) -> float:
        return self._settle(org, now).average

    def average_falls_to(self, org: str, level: float) -> float:
        """When it will, if what the organisation holds stays as it is; infinite if never or already."""
        account = self._accounts[org]
        if not account.held < level <= account.average:
            return math.inf
        gaps = (account.average - account.held) / (level - account.held)
        return account.since + AVERAGE_SECONDS * math.log(gaps)

    def drain(self, now: float) -> dict[str, SlotSeconds]:
        drained = {}
        for org in self._accounts:
            account = self._settle(org, now)
            if account.totals != SlotSeconds():
                drained[org], account.totals = account.totals, SlotSeconds()
        return drained

    def _settle(self, org: str, now: float) -> _Account:
        if self._borrowed:
            unused = max(self._capacity - self._owned, self._borrowed)
            self._lending += (now - self._since) * self._borrowed / unused
        self._since = now
        account = self._accounts[org]
        if (elapsed := now - account.since) > 0:
            held, reserved, totals = account.held, account.reserved, account.totals
            totals.entitled += elapsed * min(reserved, held + account.waiting)
            totals.received += elapsed * held
            if held > reserved:
                totals.borrowed += elapsed * (held - reserved)
            else:
                totals.lent += (self._lending - account.lending_then) * (reserved - held)
            account.average = held + (account.average - held) * math.exp(-elapsed / AVERAGE_SECONDS)
        account.since, account.lending_then = now, self._lending
        return account
