"""GET /v1/usage: a key's own limits, budgets and spend."""

import time
from typing import Any

import orjson

from accounts.callers import Caller
from budgets.ledger.scopes import scopes_of
from budgets.models import ScopeKind
from budgets.money import as_json_number, gpu_hours
from budgets.periods import as_text
from proxy.gateway import Gateway
from proxy.http.request import AsgiRequest
from proxy.limits.caps import Balance, Cap
from proxy.pipeline.running import new_record
from proxy.pipeline.tags import tags_of

# Other teams spend from these too, and their amounts are not this key's to know.
SHARED_KINDS = (ScopeKind.ORG, ScopeKind.TAG)


async def describe(gateway: Gateway, request: AsgiRequest, caller: Caller) -> bytes:
    record = new_record(caller, request.id, "usage")
    record.tags = tags_of(caller, request.tags, request.config.tags)
    scopes = scopes_of(record)
    await gateway.budgets.require_current(scopes)
    gateway.budgets.require_own_tags(record)
    now, billing = time.time(), gateway.config.billing
    spend = await gateway.budgets.spend_of(scopes[0], now)
    caps = gateway.budgets.caps(scopes, None, now)
    caps = [cap for cap in caps if not cap.budget.model or caller.may_use(cap.budget.model)]
    balances = await gateway.counters.balances(caps)
    usage = {
        "object": "usage",
        "key": caller.key_id,
        "org": caller.org,
        "team": caller.team,
        "project": caller.project or None,
        "limits": caller.limits._asdict(),
        "spend": {period: gpu_hours(cost) for period, cost in spend.items()},
        "budgets": [_entry(*each, now) for each in zip(caps, balances, strict=True)],
        "billing": {
            "currency": billing.currency or None,
            "per_gpu_hour": billing.per_gpu_hour,
            "time_zone": billing.time_zone.key,
        },
    }
    return orjson.dumps(usage, default=as_json_number)


def _entry(cap: Cap, balance: Balance, now: float) -> dict[str, Any]:
    budget, (start, end) = cap.budget, map(as_text, cap.window)
    spent = balance.spent + cap.adjusted
    if budget.is_grant:
        # The counters forget a grant once it has ended.
        spent = max(spent, budget.spent)
    amounts = {
        "effective_limit": budget.limit_at(now),
        "spent": spent,
        "held": balance.held,
    }
    return {
        "kind": budget.kind,
        "name": budget.name,
        "model": budget.model,
        "label": budget.label,
        "period": budget.period,
        "starts_at": start if budget.is_grant else None,
        "ends_at": end if budget.is_grant else None,
        **{name: None if budget.kind in SHARED_KINDS else gpu_hours(cost) for name, cost in amounts.items()},
        "exhausted": balance.spent >= cap.limit,
        "resets_at": None if budget.is_grant else end,
    }
