"""Limits how fast each person makes changes, since every one stays in the audit log for good."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from accounts.actor import Actor
from accounts.roles import Role
from llmflow.core.allowances import Allowances

TOO_MANY = "You have made too many changes in a short time."


class Rate(NamedTuple):
    at_once: int
    per_minute: int


MEMBER_RATE = Rate(60, 6)
# Enough for a script that gives a thousand students an account, a role, a key and a budget.
ADMIN_RATE = Rate(5000, 120)


class ChangeLimit:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._allowances: dict[Rate, Allowances] = {}
        self._lock = threading.Lock()

    def take(self, actor: Actor) -> float:
        """Counts one change and returns zero, or returns the seconds until one is allowed."""
        roles = {held.role for held in actor.roles}
        if not actor.user or Role.PROXY_ADMIN in roles:
            return 0
        rate = ADMIN_RATE if roles & {Role.ORG_ADMIN, Role.TEAM_ADMIN} else MEMBER_RATE
        person, per_second = (actor.user.pk, actor.user.created_at), rate.per_minute / 60
        with self._lock:
            allowances = self._allowances.setdefault(rate, Allowances(rate.at_once, per_second))
            if (left := allowances.left(person, now := self._clock())) < 1:
                return (1 - left) / per_second
            allowances.spend(person, 1, now)
        return 0


def refusal(wait: float) -> str:
    return f"{TOO_MANY} Try again in {math.ceil(wait)} s."


limit = ChangeLimit()
