"""A key's own limits, budgets and spend."""

import time
from typing import Any

import orjson

from accounts.callers import Caller
from budgets.ledger.scopes import scopes_of
from budgets.models import ScopeKind
from budgets.money import as_json_number, gpu_hours
from budgets.periods import as_text
from proxy.call import new_record
from proxy.exchange import Exchange
from proxy.gateway import Gateway
from proxy.live import Balance, Cap
from proxy.tags import tags_of

PATH = "/v1/usage"
# Other teams spend from these too, and their amounts are not this key's to know.
SHARED_KINDS = (ScopeKind.ORG, ScopeKind.TAG)


async def describe(gateway: Gateway, exchange: Exchange, caller: Caller) -> bytes:
    accounting, record = gateway.accounting, new_record(exchange, caller, "usage")
    record.tags = ",".join(tags_of(exchange, caller))
    scopes = scopes_of(record)
    await accounting.budgets.require_current(scopes)
    now = time.time()
    spend = await accounting.spend_of(scopes[0], now)
    caps = accounting.budgets.caps(scopes, None, now)
    caps = [cap for cap in caps if not cap.budget.model or caller.may_use(cap.budget.model)]
    standing = {
        "object": "usage",
        "key": caller.key_id,
        "org": caller.org,
        "team": caller.team,
        "project": caller.project or None,
        "limits": caller.limits._asdict(),
        "spend": {period: gpu_hours(cost) for period, cost in spend.items()},
        "budgets": list(map(_entry, caps, await accounting.live.balances(caps))),
    }
    return orjson.dumps(standing, default=as_json_number)


def _entry(cap: Cap, balance: Balance) -> dict[str, Any]:
    budget = cap.budget
    amounts = {"effective_limit": cap.limit, "spent": balance.spent, "held": balance.held}
    return {
        "kind": budget.kind,
        "name": budget.name,
        "model": budget.model,
        "period": budget.period,
        **{name: None if budget.kind in SHARED_KINDS else gpu_hours(cost) for name, cost in amounts.items()},
        "exhausted": balance.spent >= cap.limit,
        "resets_at": as_text(cap.window.end),
    }
