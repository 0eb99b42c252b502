"""The counters in Redis. The rules are in proxy/redis/lua; this keeps what to send again on a reconnect."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from budgets.periods import DAY
from proxy.errors import ApiError, redis_unavailable
from proxy.limits.caps import Balance, Cap, Shortfall, shortfall_of
from proxy.limits.counters import Admission, Hold
from proxy.limits.rate_status import RateStatus

if TYPE_CHECKING:  # A gateway without Redis should not pay for loading its library.
    from proxy.redis.client import RedisClient

# A billion GPU-hours. Redis counts in 64 bits, and no request may be able to overflow them.
MAX_AMOUNT = 10**18


class RedisCounters:
    def __init__(self, redis: "RedisClient") -> None:
        self.redis = redis
        self._admitted: dict[str, str] = {}
        self._holds: dict[str, Hold] = {}
        self._spends: list[Any] = []
        redis.on_connect.append(self._send_again)

    def require_ready(self) -> None:
        if not self.redis.is_ready:
            raise redis_unavailable()

    async def admit(self, admission: Admission, caps: Sequence[Cap]) -> tuple[RateStatus, Shortfall | None]:
        answer = await self.redis.ask("admit", _admission(admission), _caps(caps))
        shortfall, refused_by = shortfall_of(caps, _balances(answer)), answer.get("refused_by")
        if not (shortfall or refused_by):
            self._admitted[admission.id] = admission.key_id
        left = answer["left"]
        rates = RateStatus(admission.key_id, admission.limits, admission.tokens, left[0], left[1], refused_by)
        return rates, shortfall

    async def hold(self, admission: Admission, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        if admission.id in self._holds:
            return None
        hold = Hold(admission, caps, amount)
        answer = await self.redis.ask("hold", *arguments_of(hold))
        if answer["placed"]:
            self.note_placed(hold)
        return shortfall_of(caps, _balances(answer))

    def note_placed(self, hold: Hold) -> None:
        """Notes a hold that Redis has placed, perhaps together with a slot, so that `hold` skips it."""
        self._holds[hold.admission.id] = hold

    async def settle(self, admission: Admission, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        self._admitted.pop(admission.id, None)
        self._holds.pop(admission.id, None)
        # Without Redis, the next reconnect gives back what was taken, and `catch_up` brings the cost.
        self.redis.post("settle", _admission(admission), float(used_tokens), _caps(caps), _amount(cost))
        # Yielding lets the step be sent before the answer's last byte, so that it reaches Redis before
        # the client's next request can.
        await asyncio.sleep(0)

    async def settled(self) -> None:
        with contextlib.suppress(ApiError):
            await self.redis.ask("ping")

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        self._spends = [(_cap(cap), _amount(spent)) for cap, spent in spends if spent]
        self.redis.post("catch_up", self._spends)

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]:
        return _balances(await self.redis.ask("balances", _caps(caps)))

    def _send_again(self) -> None:
        # Newer figures follow from the ledger, unless the database is down too.
        self.redis.post("catch_up", self._spends)
        for request_id, key_id in self._admitted.items():
            self.redis.post("put_admission", request_id, key_id)
        for hold in self._holds.values():
            self.redis.post("put_hold", *arguments_of(hold))


def arguments_of(hold: Hold) -> tuple[Any, ...]:
    return hold.admission.id, _caps(hold.caps), _amount(hold.amount)


def _admission(admission: Admission) -> dict[str, Any]:
    limits = {name: limit or 0 for name, limit in admission.limits._asdict().items()}
    return {"id": admission.id, "key": admission.key_id, "tokens": float(admission.tokens), **limits}


def _cap(cap: Cap) -> tuple[str, str, int, str]:
    start, end = map(int, cap.window)
    budget = cap.budget
    # After a restore, a new budget can get the ID of a lost one, and must not inherit its spend.
    return str(budget.id), f"{start}-{end}:{budget.scope}:{budget.model}", end + DAY, str(cap.limit)


def _caps(caps: Sequence[Cap]) -> list[Any]:
    return list(map(_cap, caps))


def _amount(amount: int) -> str:
    return str(min(amount, MAX_AMOUNT))


def _balances(answer: dict[str, Any]) -> list[Balance]:
    return [Balance(int(spent), int(held)) for spent, held in answer["balances"]]
