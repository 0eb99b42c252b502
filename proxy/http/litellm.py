"""What LiteLLM's clients ask for besides inference: /key/info, and its health checks."""

import math
import time
from collections.abc import Iterable
from typing import Any

import orjson

from accounts import credentials
from accounts.callers import Caller
from budgets.ledger.scopes import scopes_of
from budgets.money import as_json_number, gpu_hours, money_of
from budgets.periods import as_text
from proxy.errors import ApiError
from proxy.gateway import Gateway
from proxy.http.request import AsgiRequest
from proxy.pipeline.running import new_record

READINESS = "/health/readiness"
HEALTH_PATHS = frozenset({"/health/liveliness", "/health/liveness", READINESS})
_DURATIONS = {"day": "1d", "week": "7d", "month": "30d"}


def health(gateway: Gateway, path: str) -> tuple[int, bytes]:
    """Anyone who may call the API may ask, so it gives no reason."""
    if path != READINESS:
        return 200, orjson.dumps("I'm alive!")
    return (503, b'{"status":"unavailable"}') if gateway.problem() else (200, b'{"status":"healthy"}')


async def key_info(gateway: Gateway, request: AsgiRequest, caller: Caller) -> bytes:
    """The calling key, under LiteLLM's names. Amounts are money where there is a price, or else GPU-hours."""
    for asked in request.query("key"):
        if asked != caller.key_id and caller.secret_hash not in (asked, credentials.digest(asked)):
            message = "/key/info describes only the key that calls it. Admins can use /admin/keys."
            raise ApiError(403, "permission_denied", message)
    billing, models = gateway.config.billing, gateway.catalogue.models
    spend = await _spend(gateway, request, caller)
    for name in ("spend", "max_budget"):
        if (cost := spend[name]) is not None:
            spend[name] = money_of(cost, billing.price) if billing.price else gpu_hours(cost)
    info = {
        "key_name": caller.key_id,
        "key_alias": caller.key_name or None,
        "team_id": caller.team,
        "organization_id": caller.org,
        "user_id": None if caller.user_id is None else str(caller.user_id),
        "models": [] if caller.allowed_models is None else _usable(caller, models),
        "expires": as_text(caller.valid_until) if caller.valid_until < math.inf else None,
        "blocked": False,
        "rpm_limit": caller.limits.rpm,
        "tpm_limit": caller.limits.tpm,
        "max_parallel_requests": caller.limits.max_inflight,
        "metadata": {"tags": caller.tags},
        "unit": billing.currency if billing.price else "GPU-hours",
        **spend,
    }
    return orjson.dumps({"key": caller.key_id, "info": info}, default=as_json_number)


def _usable(caller: Caller, models: Iterable[str]) -> list[str]:
    """To LiteLLM's clients an empty list means every model, and this name means none."""
    return list(filter(caller.may_use, models)) or ["no-default-models"]


async def _spend(gateway: Gateway, request: AsgiRequest, caller: Caller) -> dict[str, Any]:
    """Against the key's own budget that has least left or, without one, this month's."""
    scope, now = scopes_of(new_record(caller, request.id, "key_info"))[0], time.time()
    await gateway.budgets.require_current([scope])
    caps = gateway.budgets.caps([scope], "", now)
    if not (caps := [cap for cap in caps if cap.window.start <= now < cap.window.end]):
        spent = (await gateway.budgets.spend_of(scope, now))["month"]
        return {"spend": spent, "max_budget": None, "budget_duration": None, "budget_reset_at": None}
    balances = zip(caps, await gateway.counters.balances(caps), strict=True)
    cap, balance = min(balances, key=lambda each: each[0].limit - each[1].spent)
    return {
        "spend": balance.spent + cap.adjusted,
        "max_budget": cap.budget.limit_at(now),
        "budget_duration": _DURATIONS.get(cap.budget.period),
        "budget_reset_at": None if cap.budget.is_grant else as_text(cap.window.end),
    }
