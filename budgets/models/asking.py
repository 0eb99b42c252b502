"""The table of budget requests."""

import secrets
from dataclasses import replace
from typing import Self

from django.db import models
from django.db.models import Q
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import User
from budgets.models.budgets import Budget

MAX_TEXT_LENGTH = 1000


def new_request_id() -> str:
    return f"ask-{secrets.token_hex(8)}"


class RequestState(models.TextChoices):
    WAITING = "waiting"
    APPROVED = "approved"
    DECLINED = "declined"
    WITHDRAWN = "withdrawn"
    # Never stored: the time for which it asked has passed without an answer.
    EXPIRED = "expired"


class BudgetRequestQuerySet(models.QuerySet["BudgetRequest"]):
    def visible_to(self, actor: Actor) -> Self:
        """The actor's own, and those for the budgets that a role lets them read."""
        if actor.sees_everything:
            return self
        readable = Q(budget__in=Budget.objects.visible_to(replace(actor, user=None, user_id=None)))
        return self.filter(readable | Q(asked_by=actor.user) if actor.user else readable)

    def in_state(self, state: str) -> Self:
        now = timezone.now()
        if state == RequestState.EXPIRED:
            return self.filter(outcome="", expires_at__lte=now)
        if state == RequestState.WAITING:
            return self.filter(outcome="", expires_at__gt=now)
        return self.filter(outcome=state)


class BudgetRequest(models.Model):
    """One person's request to have a budget raised. Amounts are nano-GPU-hours."""

    id = models.CharField(primary_key=True, max_length=64, default=new_request_id, editable=False)
    budget = models.ForeignKey(Budget, models.CASCADE, related_name="requests")
    asked_by = models.ForeignKey(User, models.CASCADE, related_name="budget_requests")
    asked_at = models.DateTimeField(default=timezone.now)
    amount = models.BigIntegerField()
    expires_at = models.DateTimeField(db_index=True, help_text="Until when the increase is wanted.")
    reason = models.CharField(max_length=MAX_TEXT_LENGTH)
    outcome = models.CharField(max_length=16, blank=True, help_text="Its state, or empty while it has none.")
    # Null for the operator.
    decided_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    decided_at = models.DateTimeField(null=True, blank=True)
    answer = models.CharField(max_length=MAX_TEXT_LENGTH, blank=True)
    approved_amount = models.BigIntegerField(null=True, blank=True)
    approved_until = models.DateTimeField(null=True, blank=True)

    objects = BudgetRequestQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id

    @property
    def state(self) -> str:
        return self.outcome or (
            RequestState.WAITING if timezone.now() < self.expires_at else RequestState.EXPIRED
        )
