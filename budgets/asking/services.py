"""Every write to a budget request. Amounts are GPU-hours, and errors are as in `accounts.services`."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from django.core.exceptions import PermissionDenied, ValidationError
from django.utils import timezone

from accounts import audit, rights
from accounts.actor import Actor
from accounts.services.base import conflict, locked_as
from budgets import services
from budgets.admins import RELATED, may_raise
from budgets.asking import letters
from budgets.asking.reach import may_ask
from budgets.models import Budget, BudgetRequest, RequestState
from budgets.models.asking import MAX_TEXT_LENGTH, BudgetRequestQuerySet
from budgets.money import gpu_hours, nano
from budgets.reports.scope_spend import with_spend
from budgets.wording import in_hours, local_time

# Each request sends mail.
MAX_REQUESTS_A_DAY = 10


def requests_seen_by(actor: Actor) -> BudgetRequestQuerySet:
    related = (f"budget__{name}" for name in RELATED)
    return BudgetRequest.objects.visible_to(actor).select_related("asked_by", "decided_by", *related)


def ask(
    actor: Actor, budget: Budget, *, amount: Decimal | int, reason: str, expires_at: datetime | None = None
) -> BudgetRequest:
    """With no `expires_at`, it is for the present period, or until a grant ends."""
    with locked_as(actor) as actor:
        budget, now = _afresh(budget), timezone.now()
        if may_raise(actor, budget):
            raise PermissionDenied("There is nobody to ask: you may raise this budget yourself.")
        rights.require(may_ask(actor, budget), "ask for more on this budget")
        assert actor.user
        if not (reason := _text(reason, "reason")):
            raise ValidationError({"reason": "Say what it is for."})
        asked = BudgetRequest(budget=budget, asked_by=actor.user, amount=_amount(amount), reason=reason)
        asked.expires_at = _end(budget, expires_at or budget.resets_at)
        own = BudgetRequest.objects.filter(asked_by=actor.user)
        if own.in_state(RequestState.WAITING).filter(budget=budget).exists():
            raise conflict("name", "Your last request for this budget is still waiting. Withdraw it first.")
        if own.filter(asked_at__gt=now - timedelta(days=1)).count() >= MAX_REQUESTS_A_DAY:
            raise conflict("name", f"You may make {MAX_REQUESTS_A_DAY} requests in 24 hours.")
        asked.save()
        _audit(actor, "budget.asked", asked, asked.amount, asked.expires_at)
        letters.send_request(asked)
        return asked


def approve(
    actor: Actor,
    asked: BudgetRequest,
    *,
    amount: Decimal | int | None = None,
    expires_at: datetime | None = None,
    answer: str = "",
) -> BudgetRequest:
    """Adds to any increase that stands. What is left out is as it was asked for."""
    with locked_as(actor) as actor:
        budget = _to_decide(actor, asked)
        extra, until = asked.amount if amount is None else _amount(amount), expires_at or asked.expires_at
        standing, ends = budget.effective_limit - budget.max_cost, budget.increase_expires_at
        # A budget has one increase. Either date would lengthen or cut an amount that was agreed.
        if standing and ends and not expires_at and ends != until:
            raise conflict(
                "expires_at",
                f"It is raised by {in_hours(standing)} until {local_time(ends)}. Give the one end for both.",
            )
        total, until = gpu_hours(standing + extra), _end(budget, until)
        # The end of a grant may be more than a year away, which only the default allows.
        end = None if until == budget.resets_at else until
        services.increase_budget(actor, **names_of(budget), amount=total, expires_at=end)
        asked.approved_amount, asked.approved_until = extra, until
        _close(actor, asked, RequestState.APPROVED, answer)
        _audit(actor, "budget.request_approved", asked, extra, until)
        letters.send_answer(asked)
        return asked


def decline(actor: Actor, asked: BudgetRequest, *, answer: str = "") -> BudgetRequest:
    with locked_as(actor) as actor:
        _to_decide(actor, asked)
        _close(actor, asked, RequestState.DECLINED, answer)
        _audit(actor, "budget.request_declined", asked, asked.amount, asked.expires_at)
        letters.send_answer(asked)
        return asked


def withdraw(actor: Actor, asked: BudgetRequest) -> BudgetRequest:
    with locked_as(actor) as actor:
        rights.require(actor.user_id == asked.asked_by_id, "withdraw someone else's request")
        _require_waiting(asked)
        _close(actor, asked, RequestState.WITHDRAWN, "")
        _audit(actor, "budget.request_withdrawn", asked, asked.amount, asked.expires_at)
        return asked


def names_of(budget: Budget) -> dict[str, Any]:
    """The budget as `budgets.services` takes it."""
    return {"kind": budget.kind, "name": budget.name, "model": budget.model, "label": budget.label}


def _afresh(budget: Budget) -> Budget:
    found = with_spend(Budget.objects.filter(pk=budget.pk), timezone.now()).select_related(*RELATED).first()
    if not found:
        raise conflict("name", "This budget has been removed.")
    return found


def _to_decide(actor: Actor, asked: BudgetRequest) -> Budget:
    budget = _afresh(asked.budget)
    rights.require(may_raise(actor, budget), "decide on this request")
    rights.require(actor.user_id != asked.asked_by_id, "decide on your own request")
    _require_waiting(asked)
    return budget


def _require_waiting(asked: BudgetRequest) -> None:
    """Call it under the lock: of two answers at once, the second is refused."""
    if stored := BudgetRequest.objects.filter(pk=asked.pk).first():
        if stored.state == RequestState.WAITING:
            return
        raise conflict("id", f"This request is {stored.state} already.")
    raise conflict("id", "This request's budget has been removed.")


def _close(actor: Actor, asked: BudgetRequest, outcome: str, answer: str) -> None:
    asked.answer, asked.outcome = _text(answer, "answer"), outcome
    asked.decided_by, asked.decided_at = actor.user, timezone.now()
    asked.save()


def _amount(hours: Decimal | int) -> int:
    if not Decimal(hours).is_finite() or hours > services.MAX_GPU_HOURS or nano(hours) <= 0:
        raise ValidationError(
            {"amount": f"Give more than 0 GPU-hours, and {services.MAX_GPU_HOURS} at most."}
        )
    return nano(hours)


def _end(budget: Budget, moment: datetime) -> datetime:
    """An increase of a grant ends with the grant at the latest, however far off that is."""
    now = timezone.now()
    if budget.is_grant and budget.resets_at <= now:
        raise conflict(
            "name", "This grant has ended, so raising it would allow nothing. A new one is needed."
        )
    if budget.is_grant and moment >= budget.resets_at:
        return budget.resets_at
    if not now < moment <= now + services.LONGEST_INCREASE:
        raise ValidationError({"expires_at": "It must be in the future, and within a year."})
    return moment


def _text(text: str, field: str) -> str:
    if len(text := text.strip().replace("\r\n", "\n")) > MAX_TEXT_LENGTH:
        raise ValidationError({field: f"Use {MAX_TEXT_LENGTH} characters at most."})
    return text


def _audit(actor: Actor, action: str, asked: BudgetRequest, amount: int, until: datetime) -> None:
    """Without the reason and the answer, since free text could not be erased with a person."""
    budget = asked.budget
    after = {"request": asked.pk, "amount": f"{gpu_hours(amount).normalize():f}", "expires_at": until}
    audit.record(actor, action, budget, within=budget.team or budget.org, after=after)
