"""What the console tells someone about the budgets that they are under, whose amounts they may not see."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from django.utils import timezone

from accounts.actor import Actor
from accounts.models.keys import Authority
from budgets.admins import Admins, authority_of
from budgets.asking.reach import budgets_over
from budgets.fullness import scope_in_service
from budgets.models import Budget
from budgets.reports.scope_spend import refusing
from budgets.wording import local_time
from llmflow.console import lookups

NAMED_ADMINS = 3
# The most budgets above one person that a page examines.
MAX_BUDGETS = 500


class Way(NamedTuple):
    """How a budget can be raised, as one person sees it."""

    may_raise: bool
    whom_to_ask: str


def own_budgets(actor: Actor) -> list[Budget]:
    """Without those on models that the actor may not use, and so may not know of."""
    over = budgets_over(actor).filter(scope_in_service(timezone.now()))
    # The query for their spend is slow to build, so it is kept small, and left out if there are none.
    ids = list(over.order_by("pk").values_list("pk", flat=True)[:MAX_BUDGETS])
    found = list(lookups.for_gauges(Budget.objects.filter(pk__in=ids)).order_by("pk")) if ids else []
    if not any(budget.model for budget in found):
        return found
    usable = {"", *(model.name for model in lookups.usable_models(actor))}
    return [budget for budget in found if budget.model in usable]


def refusers(budgets: Iterable[Budget]) -> list[Budget]:
    """Those that refuse calls. Of a scope's grants, only the one that is nearest to allowing them again."""
    nearest: dict[object, Budget] = {}
    for budget in sorted(refusing(budgets), key=_distance):
        nearest.setdefault((budget.scope, budget.model) if budget.is_grant else budget.pk, budget)
    return list(nearest.values())


def why_refused(budget: Budget) -> str:
    """Why, and until when."""
    if budget.resets_at <= budget.as_of:
        return f"It ended on {local_time(budget.resets_at)}, and no other grant has anything left."
    if budget.as_of < budget.period_start:
        return f"It starts on {local_time(budget.period_start)}."
    if not budget.effective_limit:
        return "Its limit is 0, which bars all calls."
    if budget.is_grant:
        return "It is used up, and no other grant has anything left."
    return f"It is used up until {local_time(budget.resets_at)}."


def has_ended(budget: Budget) -> bool:
    return budget.ends_at is not None and budget.ends_at <= timezone.now()


def ways_to_raise(actor: Actor, budgets: Sequence[Budget]) -> list[Way]:
    if not budgets:
        return []
    admins = Admins(budgets)
    return [
        Way(authority_of(actor, budget) >= admins.needed[budget.pk], _whom_to_ask(admins, budget))
        for budget in budgets
    ]


def _whom_to_ask(admins: Admins, budget: Budget) -> str:
    """Gateway admins go unnamed, since they may be of another institution."""
    level, people = next(iter(admins.deciders_of(budget).items()), (Authority.GATEWAY, []))
    if level == Authority.GATEWAY:
        return "a gateway admin"
    return " or ".join(person.name for person in people[:NAMED_ADMINS])


def _distance(budget: Budget) -> tuple[int, float]:
    """A grant in force can be raised, and one that is to come needs only waiting for."""
    if budget.resets_at <= budget.as_of:
        return 2, -budget.resets_at.timestamp()
    return int(budget.as_of < budget.period_start), budget.period_start.timestamp()
