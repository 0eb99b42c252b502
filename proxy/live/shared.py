"""Live state in Redis. The rules are in proxy/shared/lua; this remembers what to say again on a join."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from budgets.periods import DAY
from proxy.errors import ApiError
from proxy.live.allowance import Allowance
from proxy.live.caps import Balance, Cap, Shortfall, shortfall_of
from proxy.live.interface import Claim, Hold

if TYPE_CHECKING:
    from proxy.shared import Link

# A billion GPU-hours. Redis counts in 64 bits, and no request may be able to overflow them.
MAX_AMOUNT = 10**18


class SharedLive:
    def __init__(self, link: "Link") -> None:
        self.link = link
        self._admitted: dict[str, str] = {}
        self._holds: dict[str, Hold] = {}
        self._spends: list[Any] = []
        link.on_join.append(self._restate)

    async def admit(self, claim: Claim, caps: Sequence[Cap]) -> tuple[Allowance, Shortfall | None]:
        answer = await self.link.ask("admit", _claim(claim), _caps(caps))
        shortfall, refused_by = shortfall_of(caps, _balances(answer)), answer.get("refused_by")
        if not (shortfall or refused_by):
            self._admitted[claim.id] = claim.key_id
        requests_left, tokens_left = answer["left"]
        allowance = Allowance(
            claim.key_id, claim.limits, claim.tokens, requests_left, tokens_left, refused_by
        )
        return allowance, shortfall

    async def hold(self, claim: Claim, caps: Sequence[Cap], amount: int) -> Shortfall | None:
        if claim.id in self._holds:
            return None
        hold = Hold(claim, caps, amount)
        answer = await self.link.ask("hold", *arguments_of(hold))
        if answer["placed"]:
            self.note_placed(hold)
        return shortfall_of(caps, _balances(answer))

    def note_placed(self, hold: Hold) -> None:
        """Also for one that Redis placed together with a slot, which `hold` then need not ask for."""
        self._holds[hold.claim.id] = hold

    async def settle(self, claim: Claim, used_tokens: int, caps: Sequence[Cap], cost: int) -> None:
        self._admitted.pop(claim.id, None)
        self._holds.pop(claim.id, None)
        # Without Redis, the next join gives back what the claim took, and `catch_up` brings its cost.
        self.link.post("settle", _claim(claim), float(used_tokens), _caps(caps), _amount(cost))
        # That is sent on the loop's next turn. Going ahead of the answer's last byte, it reaches Redis
        # before the client's next request can.
        await asyncio.sleep(0)

    async def settled(self) -> None:
        with contextlib.suppress(ApiError):
            await self.link.ask("ping")

    async def catch_up(self, spends: Sequence[tuple[Cap, int]]) -> None:
        self._spends = [(_cap(cap), _amount(spent)) for cap, spent in spends if spent]
        self.link.post("catch_up", self._spends)

    async def balances(self, caps: Sequence[Cap]) -> list[Balance]:
        return _balances(await self.link.ask("balances", _caps(caps)))

    def _restate(self) -> None:
        # Newer figures follow from the ledger, unless the database is down too.
        self.link.post("catch_up", self._spends)
        for claim_id, key_id in self._admitted.items():
            self.link.post("put_claim", claim_id, key_id)
        for hold in self._holds.values():
            self.link.post("put_hold", *arguments_of(hold))


def arguments_of(hold: Hold) -> tuple[Any, ...]:
    return hold.claim.id, _caps(hold.caps), _amount(hold.amount)


def _claim(claim: Claim) -> dict[str, Any]:
    rpm, tpm, max_inflight = claim.limits
    return {
        "id": claim.id,
        "key": claim.key_id,
        "rpm": rpm or 0,
        "tpm": tpm or 0,
        "max_inflight": max_inflight or 0,
        "tokens": float(claim.tokens),
    }


def _cap(cap: Cap) -> tuple[str, str, int, str]:
    start, end = map(int, cap.window)
    return str(cap.budget.id), f"{start}-{end}", end + DAY, str(cap.limit)


def _caps(caps: Sequence[Cap]) -> list[Any]:
    return list(map(_cap, caps))


def _amount(amount: int) -> str:
    return str(min(amount, MAX_AMOUNT))


def _balances(answer: dict[str, Any]) -> list[Balance]:
    return [Balance(int(spent), int(held)) for spent, held in answer["balances"]]
