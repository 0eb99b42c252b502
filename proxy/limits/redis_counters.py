"""The counters in Redis. The rules are in proxy/redis/lua; this keeps what to send again on a reconnect."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from cachetools import TTLCache

from accounts.callers import Bucket, RateLimits
from budgets.periods import DAY, Window
from proxy.errors import ApiError, redis_unavailable
from proxy.limits.caps import Balance, Cap, Shortfall, shortfall_of
from proxy.limits.counters import Admission, Ahead, Hold, OnTopUp, Verdict
from proxy.limits.local_rates import LocalRates
from proxy.limits.rate_status import RateStatus, Standing, top_up_refusal

if TYPE_CHECKING:  # A gateway without Redis should not pay for loading its library.
    from proxy.redis.client import RedisClient

# A billion GPU-hours. Redis counts in 64 bits, and no request may be able to overflow them.
MAX_AMOUNT = 10**18
# The script's JSON keeps 14 digits.
MAX_TOKENS = 10**12
# A recount can lower a spend, so what Redis said of a spent budget is trusted only for so long.
SPENT_SECONDS = 2
MAX_SPENT_BUDGETS = 10_000


class RedisCounters:
    def __init__(self, redis: "RedisClient", clock: Callable[[], float] = time.monotonic) -> None:
        self.redis = redis
        # What Redis last said and this process has done since, to which other replicas can only add.
        self._known_rates = LocalRates(clock)
        self._known_spent: TTLCache[tuple[int, Window], int] = TTLCache(
            MAX_SPENT_BUDGETS, SPENT_SECONDS, clock
        )
        self._admitted: dict[str, Admission] = {}
        self._holds: dict[str, Hold] = {}
        self._provisional: dict[str, tuple[Sequence[Cap], int]] = {}
        self._spends: dict[int, Any] = {}
        redis.on_connect.append(self._send_again)

    def require_ready(self) -> None:
        if not self.redis.is_ready:
            raise redis_unavailable()

    def foresee(self, buckets: Sequence[Bucket], caps: Sequence[Cap]) -> Verdict:
        balances = [Balance(self._known_spent.get((cap.budget.id, cap.window), 0)) for cap in caps]
        return self._known_rates.foresee(buckets), shortfall_of(caps, balances)

    async def admit(self, admission: Admission, caps: Sequence[Cap], ahead: Ahead = None) -> Verdict:
        if_admitted = self.redis.steps_of(ahead) if ahead else []
        answer = await self.redis.ask("admit", _admission(admission), _caps(caps), if_admitted)
        standings = [
            Standing(bucket, **found)
            for bucket, found in zip(admission.buckets, answer["standings"], strict=True)
        ]
        status, balances = RateStatus(standings, admission.tokens, answer["taken"]), _balances(answer)
        self._known_rates.adopt(status)
        if status.is_taken and admission.buckets:
            self._known_rates.take(admission)
            self._admitted[admission.id] = admission
        for cap, (spent, _) in zip(caps, balances, strict=True):
            if spent >= cap.limit:
                self._known_spent[cap.budget.id, cap.window] = spent
        return status, shortfall_of(caps, balances)

    async def hold(self, admission: Admission, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        hold = Hold(admission, caps, amount)
        if self._holds.get(admission.id) == hold:  # It was placed together with the slots.
            return None
        answer = await self.redis.ask("hold", *arguments_of(hold))
        self.note_hold(hold, is_placed=answer["placed"])
        return shortfall_of(caps, _balances(answer))

    def note_hold(self, hold: Hold, *, is_placed: bool) -> None:
        """Takes Redis's answer to a hold. Either way, the request's earlier one is gone."""
        if is_placed:
            self._holds[hold.admission.id] = hold
        else:
            self._holds.pop(hold.admission.id, None)

    def held_on(self, request_id: str) -> Sequence[Cap]:
        return self._holds[request_id].caps if request_id in self._holds else ()

    def top_up(self, hold: Hold, on_answer: OnTopUp) -> None:
        step = ("top_up", _admission(hold.admission), _caps(hold.caps), _amount(hold.amount))
        if not self.redis.post(*step, on_answer=partial(self._note_top_up, hold, on_answer)):
            on_answer(redis_unavailable())

    def _note_top_up(self, hold: Hold, on_answer: OnTopUp, answer: dict[str, Any] | None) -> None:
        admission = hold.admission
        if not answer:
            on_answer(redis_unavailable())
        elif shortfall := shortfall_of(hold.caps, _balances(answer)):
            on_answer(shortfall)
        elif place := answer.get("full_bucket"):
            on_answer(top_up_refusal(admission.buckets[place - 1]))
        else:
            # The request may have been settled meanwhile.
            if admission.id in self._admitted:
                self._admitted[admission.id] = admission
            if admission.id in self._admitted or admission.id in self._holds:
                self.note_hold(hold, is_placed=True)
            on_answer(None)

    async def settle(self, admission: Admission, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        # Only Redis knows how many of the tokens have been refilled, and a debt that is not real would
        # never be found out, since the key's requests would be refused without asking.
        self._known_rates.settle(admission.id, used_tokens=0)
        self._admitted.pop(admission.id, None)
        self._holds.pop(admission.id, None)
        # Without Redis, the next reconnect gives back what was taken, and `catch_up` brings the cost.
        self.redis.post("settle", admission.id, float(used_tokens), _caps(caps), _amount(cost))
        # Yielding lets the step be sent before the answer's last byte, so that it reaches Redis before
        # the client's next request can.
        await asyncio.sleep(0)

    def spend_provisionally(self, request_id: str, caps: Sequence[Cap], cost: int) -> None:
        self._provisional[request_id] = (caps, cost)
        self.redis.post("spend_provisionally", request_id, _caps(caps), _amount(cost))

    def end_provisional(self, request_id: str, *, is_stored: bool) -> None:
        del self._provisional[request_id]
        self.redis.post("end_provisional", request_id, is_stored)

    def in_flight(self, buckets: Sequence[Bucket]) -> contextlib.AbstractContextManager[None]:
        return self._known_rates.in_flight(buckets)

    async def settled(self) -> None:
        with contextlib.suppress(ApiError):
            await self.redis.ask("ping")

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        if latest := {cap.budget.id: (_cap(cap), _amount(spent)) for cap, spent in spends if spent}:
            self._spends |= latest
            self.redis.post("catch_up", list(latest.values()))

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]:
        return _balances(await self.redis.ask("balances", _caps(caps)))

    def _send_again(self) -> None:
        # Newer figures follow from the ledger, unless the database is down too.
        self.redis.post("catch_up", list(self._spends.values()))
        for admission in self._admitted.values():
            self.redis.post("put_admission", _admission(admission))
        for hold in self._holds.values():
            self.redis.post("put_hold", *arguments_of(hold))
        for request_id, (caps, cost) in self._provisional.items():
            self.redis.post("spend_provisionally", request_id, _caps(caps), _amount(cost))


def arguments_of(hold: Hold) -> tuple[Any, ...]:
    return hold.admission.id, _caps(hold.caps), _amount(hold.amount)


def _admission(admission: Admission) -> dict[str, Any]:
    buckets = list(map(_bucket, admission.buckets))
    tokens, advance = min(admission.tokens, MAX_TOKENS), min(admission.advance, MAX_TOKENS)
    return {"id": admission.id, "buckets": buckets, "tokens": tokens, "advance": advance}


def _bucket(bucket: Bucket) -> dict[str, Any]:
    fields = {"name": bucket.name, **_limits(bucket.limits)}
    return {**fields, "room": _limits(bucket.room)} if bucket.leaves_half else fields


def _limits(limits: RateLimits) -> dict[str, int]:
    return {"rpm": limits.rpm or 0, "tpm": limits.tpm or 0, "max_inflight": limits.max_inflight or 0}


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
