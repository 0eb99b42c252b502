"""Previews and makes adjustments. Errors are as in `accounts.services`."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from itertools import groupby
from operator import attrgetter
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Max, Q
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.models import Names, Organisation
from accounts.services.base import conflict, locked_as
from budgets.adjustments import repricing
from budgets.adjustments.repricing import Price
from budgets.adjustments.summaries import GATEWAY, Summary, summary_of
from budgets.ledger.adjustments import store_adjustments
from budgets.ledger.scopes import scopes_of
from budgets.models import Adjustment, Budget, Period, ScopeKind, Span, TeamRollup
from budgets.money import nano
from budgets.periods import local_day
from budgets.reports.amounts import as_money, cents_of
from budgets.reports.lines import total_of
from budgets.reports.ranges import Days
from budgets.reports.sources import Part
from budgets.scope_names import find_scope
from llmflow.core import config
from llmflow.core.config.schema import Cost
from llmflow.core.config.schema.billing import PRICE_PLACES

# A tag belongs to no organisation, so an amount on one would be in nobody's statement.
AMOUNT_KINDS = ("org", "team", "project", "user", "key")
REPRICING_KINDS = (GATEWAY, *AMOUNT_KINDS, "tag")
MAX_GPU_HOURS = 10**8
MAX_PRICE, MAX_TOKEN_PRICE, MAX_AUDIO_PRICE = 10**9, 10_000, 10
MAX_REASON_LENGTH = 500
LONGEST_REPRICING = timedelta(days=366)
TOKEN_PRICES = {
    "input_per_mtok": "stated_input",
    "cached_per_mtok": "stated_cached",
    "output_per_mtok": "stated_output",
}
MODEL_PRICES = TOKEN_PRICES | {"audio_per_minute": "stated_audio"}


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What every adjustment states."""

    kind: str
    name: str = ""
    model: str = ""
    reason: str
    # Whether a month that has ended is corrected in its own statement, and not in this month's.
    restate: bool = False
    # An adjustment with the ID of an earlier one is refused, so that a repeated request adds nothing.
    id: str = ""


@dataclass(frozen=True, kw_only=True)
class Amount(Terms):
    """A charge or, if negative, a credit: either GPU-hours or an amount of money."""

    gpu_hours: Decimal | None = None
    amount: Decimal | None = None
    grant: str = ""
    day: date | None = None


@dataclass(frozen=True, kw_only=True)
class Repricing(Terms):
    """With no price at all, those of the configuration apply. Otherwise, only what is stated changes."""

    days: Days
    per_gpu_hour: Decimal | None = None
    input_per_mtok: Decimal | None = None
    cached_per_mtok: Decimal | None = None
    output_per_mtok: Decimal | None = None
    audio_per_minute: Decimal | None = None


def new_id() -> str:
    return f"adj_{uuid.uuid4().hex[:16]}"


def preview(actor: Actor, terms: Amount | Repricing) -> Summary:
    """Changes nothing. It has no lines if there is nothing to correct."""
    return summary_of(*_draft(actor, terms))


def adjust(actor: Actor, terms: Amount | Repricing) -> Summary:
    """Stores nothing if there is nothing to correct."""
    # Worked out before the lock is taken, since it can take seconds.
    latest = _latest_row()
    shared, rows = _draft(actor, terms)
    with locked_as(actor) as actor:
        _require_right(actor)
        if _latest_row() != latest:
            shared, rows = _draft(actor, terms)
        summary = summary_of(shared, rows)
        if rows:
            store_adjustments(rows)
            _audit(actor, summary)
        return summary


def _latest_row() -> int:
    return int(Adjustment.objects.aggregate(latest=Max("pk", default=0))["latest"])


def _require_right(actor: Actor) -> None:
    rights.require(rights.may_adjust(actor), "make adjustments")


def _draft(actor: Actor, terms: Amount | Repricing) -> tuple[Adjustment, list[Adjustment]]:
    """A row with what all the rows share, and the rows."""
    _require_right(actor)
    if not 0 < len(reason := " ".join(terms.reason.split())) <= MAX_REASON_LENGTH:
        raise ValidationError({"reason": f"Give a reason, of {MAX_REASON_LENGTH} characters at most."})
    if terms.id and Adjustment.objects.filter(correction=terms.id).exists():
        raise conflict("id", "This adjustment has been made already.")
    scope, model = _find_scope(actor, terms), _find_model(terms.model)
    shared: dict[str, Any] = {"scope": scope.scope, "reason": reason, "correction": terms.id or new_id()}
    # A person is kept by their ID, so that a rename or an erasure leaves no name behind.
    shared |= {"created_by": str(actor.user_id or actor.name), "created_at": timezone.now()}
    today = local_day(shared["created_at"].timestamp())
    if isinstance(terms, Amount):
        rows = [_amount_row(terms, scope, model, today)]
    else:
        rows = _repriced_rows(terms, scope, model, today)
        shared |= {"repriced_from": terms.days.start, "repriced_to": terms.days.end - timedelta(days=1)}
    for row in rows:
        for field, value in shared.items():
            setattr(row, field, value)
        row.booked_on = row.day if terms.restate or row.day >= today.replace(day=1) else today
    return rows[0] if rows else Adjustment(**shared, user_id=scope.user_id or 0), rows


def _find_scope(actor: Actor, terms: Terms) -> Budget:
    if terms.kind not in (kinds := AMOUNT_KINDS if isinstance(terms, Amount) else REPRICING_KINDS):
        raise ValidationError({"kind": f"Use one of {', '.join(kinds)}."})
    if (terms.kind == GATEWAY) == bool(terms.name):
        problem = "Leave the name out for the whole gateway." if terms.name else f"Name the {terms.kind}."
        raise ValidationError({"name": problem})
    scope = find_scope(actor, terms.kind, terms.name) if terms.name else Budget(kind=GATEWAY, scope=GATEWAY)
    if scope.kind == ScopeKind.USER and not scope.user:
        problem = "This person has no account. Adjust their front end's key, or raise their budget."
        raise ValidationError({"name": problem})
    return scope


def _find_model(written: str) -> str:
    """One that has left the configuration can still be corrected."""
    names, settings = Names.load(), config.current()
    model = names.current("model", settings.model_names.get(written, written))
    if written and written not in settings.model_names:
        used = TeamRollup.objects.filter(span=Span.MONTH, model__in=names.every("model", model))
        if not used.exists():
            raise ValidationError({"model": "There is no such model."})
    return model


def _columns_of(scope: Budget) -> dict[str, Any]:
    """The values of the ledger's columns that pick out the scope's usage. A tag has none."""
    _, _, path = scope.scope.partition(":")
    team, _, part = path.partition("/")
    match scope.kind:
        case ScopeKind.ORG | ScopeKind.TEAM | ScopeKind.KEY:
            return {scope.kind: path}
        case ScopeKind.PROJECT:
            return {"team": team, "project": part}
        case ScopeKind.USER:
            return {"team": team, "user_id": scope.user_id}
    return {}


def _amount_row(terms: Amount, scope: Budget, model: str, today: date) -> Adjustment:
    if (day := terms.day or today) > today:
        raise ValidationError({"day": "This day has not come yet."})
    columns = _columns_of(scope)
    if team := scope.team:
        columns |= {"org": team.org.name, "team": team.name}
    if key := scope.key:
        columns |= {"user_id": key.owner_id or 0, "project": key.project.name if key.project else ""}
        columns["tags"] = ",".join(sorted(key.tags))
    price = _price_on(day) if day < today else _price_now()
    row = Adjustment(**columns, **price._asdict(), day=day, model=model, cost=_cost_of(terms, price))
    row.pool = entry.pool if (entry := config.current().models.get(model)) else ""
    row.grant = _funding_code(row, terms.grant)
    return row


def _price_now() -> Price:
    billing = config.current().billing
    return Price(billing.currency, billing.price)


def _price_on(day: date) -> Price:
    """That of the day's largest usage, if any of it had one."""
    used = TeamRollup.objects.filter(Part(Span.DAY, Days.through(day, day)).condition).exclude(currency="")
    found = used.order_by("-cost").values_list(*Price._fields).first()
    return Price(*found) if found else _price_now()


def _cost_of(terms: Amount, price: Price) -> int:
    if (terms.gpu_hours is None) == (terms.amount is None):
        raise ValidationError("Give either GPU-hours or an amount of money.")
    field, hours = "gpu_hours", terms.gpu_hours or Decimal(0)
    if terms.amount is not None:
        if not price.price:
            raise ValidationError({"amount": "A GPU-hour has no price in money. Give GPU-hours."})
        field, hours = "amount", terms.amount / Decimal(price.price).scaleb(-PRICE_PLACES)
    if not (hours.is_finite() and abs(hours) <= MAX_GPU_HOURS and (cost := nano(hours))):
        raise ValidationError({field: f"It cannot be 0, or come to over {MAX_GPU_HOURS:,} GPU-hours."})
    if terms.amount and as_money(cents_of(cost, price.price, price.currency), price.currency) != terms.amount:
        raise ValidationError({"amount": f"It has more decimal places than {price.currency} has."})
    return cost


def _funding_code(row: Adjustment, written: str) -> str:
    """Without a code, the amount would count in no grant. So where just one is in force, it is that."""
    scopes = scopes_of(row)
    on_model = Q(model__in={"", row.model})
    grants = Budget.objects.filter(on_model, scope__in=scopes, period=Period.ONCE)
    if written:
        used = TeamRollup.objects.filter(span=Span.MONTH, org__in=Names.load().every("org", row.org))
        if grants.filter(label=written).exists() or used.filter(grant=written).exists():
            return written
        raise ValidationError({"grant": "Neither a grant of this scope nor any usage has this funding code."})
    found = {(grant.scope, grant.label) for grant in grants if grant.covers(row.model, row.day)}
    narrowest = min((scope for scope, _ in found), key=scopes.index, default="")
    if len(codes := sorted(code for scope, code in found if scope == narrowest)) > 1:
        raise ValidationError({"grant": f"Say which grant it is for: {', '.join(codes)}."})
    return codes[0] if codes else ""


def _repriced_rows(terms: Repricing, scope: Budget, model: str, today: date) -> list[Adjustment]:
    days = terms.days
    if days.start > today:
        raise ValidationError({"from": "This day has not come yet."})
    if not timedelta(0) < days.end - days.start <= LONGEST_REPRICING:
        raise ValidationError({"to": f"Reprice from 1 to {LONGEST_REPRICING.days} days at a time."})
    where = _columns_of(scope) | ({"model": model} if model else {})
    tag = terms.name if scope.kind == ScopeKind.TAG else ""
    return repricing.differences(days, where, tag, *_right_prices(terms, model))


def _right_prices(terms: Repricing, model: str) -> tuple[Callable[[str], Cost | None], Price | None]:
    names, now = Names.load(), _price_now()
    in_file = {names.current("model", name): entry.cost for name, entry in config.current().models.items()}
    stated = {name: price for name in MODEL_PRICES if (price := getattr(terms, name)) is not None}
    if not stated and terms.per_gpu_hour is None:
        return in_file.get, now if now.currency else None
    for field, value in stated.items():
        _check_price(field, value, MAX_TOKEN_PRICE if field in TOKEN_PRICES else MAX_AUDIO_PRICE)
    if stated and not model:
        raise ValidationError({"model": "Name the model whose tokens have these prices."})
    if model not in in_file and 0 < len(stated.keys() & TOKEN_PRICES) < len(TOKEN_PRICES):
        raise ValidationError({"model": "It has left the configuration, so give all three of its prices."})
    changes: dict[str, Any] = {MODEL_PRICES[field]: value for field, value in stated.items()}
    token_prices = {model: replace(in_file.get(model) or Cost(), **changes)} if stated else {}
    if terms.per_gpu_hour is None:
        return token_prices.get, None
    _check_price("per_gpu_hour", terms.per_gpu_hour, MAX_PRICE)
    if not now.currency:
        raise ValidationError({"per_gpu_hour": "Set a currency in the configuration's billing block first."})
    if (millionths := terms.per_gpu_hour.scaleb(PRICE_PLACES)) % 1:
        raise ValidationError({"per_gpu_hour": f"Use {PRICE_PLACES} decimal places at most."})
    return token_prices.get, Price(now.currency, int(millionths))


def _check_price(field: str, price: Decimal, most: int) -> None:
    if not (price.is_finite() and 0 <= price <= most):
        raise ValidationError({field: f"Give a price from 0 to {most:,}."})


def _audit(actor: Actor, summary: Summary) -> None:
    """An entry for each organisation, with its own part, which is all that its admins may read."""
    row, by_org = summary.row, attrgetter("org")
    orgs = Organisation.objects.in_bulk({line.org for line in summary.lines}, field_name="name")
    terms = {"scope": row.scope, "reason": row.reason}
    if row.repriced_from:
        terms["repriced"] = f"{row.repriced_from} to {row.repriced_to}"
    events = []
    for org, lines in groupby(sorted(summary.lines, key=by_org), by_org):
        total = total_of(lines)
        amounts = [f"{amount} {currency}" for currency, amount in total.amounts.items()]
        after = terms | {"gpu_hours": f"{total.gpu_hours.normalize():f}", "amount": " and ".join(amounts)}
        events.append(audit.Event("adjustment.made", row.correction, orgs.get(org), after=after))
    audit.record_all(actor, events or [audit.Event("adjustment.made", row.correction, after=terms)])
