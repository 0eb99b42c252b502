"""Budgets, and what was spent of them in the source."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta
from typing import Any

from django.utils import timezone

from budgets import services
from budgets.carried_spend import CarriedSpend, carry_spend
from budgets.models import Budget, Period, ScopeKind
from budgets.money import gpu_hours, nano
from budgets.periods import days_of, local_day
from llmflow.importers.steps.work import Work, in_groups
from llmflow.importers.wanted import Scope, WantedBudget

# A grant needs an end, and a budget that never resets has none.
END_OF_GRANTS = datetime(2100, 1, 1, tzinfo=UTC)
# A grant counts spend of any day. This long ago, no other budget does.
AGE_OF_GRANTS_SPEND = timedelta(days=62)


def import_budgets(work: Work) -> None:
    # Defaults come last, or their copies would stand where people's own budgets are to go.
    scopes = sorted(work.wanted.budgets, key=lambda scope: scope.kind == ScopeKind.MEMBERS)
    today = local_day(timezone.now().timestamp())
    for group in in_groups(work.track(scopes, "Budgets")):
        places = {scope: place for scope in group if (place := _place_of(work, scope))}
        stored: dict[str, dict[tuple[str, str], Budget]] = defaultdict(dict)
        for budget in Budget.objects.filter(scope__in=[place["scope"] for place in places.values()]):
            stored[budget.scope][budget.model, budget.label] = budget
        new, spend = [], []
        for scope, place in places.items():
            item, terms, budgets = work.memory.recall("budgets", scope), {}, []
            last = item.state if item else {"terms": {}, "carried": []}
            for wanted in work.wanted.budgets[scope]:
                budgets.append(draft := _draft(wanted, place, stored[place["scope"]]))
                terms[identity := f"{draft.label}/{draft.model}"] = [draft.period, draft.max_cost]
                if terms[identity] == last["terms"].get(identity):
                    continue
                if present := stored[draft.scope].get((draft.model, draft.label)):
                    _lower(work, present, draft)
                elif not wanted.is_default:
                    new.append(draft)
                    work.report.change("New budgets", _title(draft))
            more = _spend_to_carry(budgets, last["carried"], today)
            spend += more
            carried = [[each.day.isoformat(), each.model, each.grant, each.cost] for each in more]
            work.memory.keep("budgets", scope, {"terms": terms, "carried": last["carried"] + carried})
        services.create_budgets(work.actor, new)
        carry_spend(work.actor, spend)
        for each in spend:
            work.report.change("Spend that is carried over", f"{each.budget}: {_hours(each.cost)}")


def _place_of(work: Work, scope: Scope) -> dict[str, Any] | None:
    """The columns that tie a budget to the scope. None if that was left out."""
    match scope.kind:
        case ScopeKind.ORG if org := work.orgs.get(scope.id):
            name, owners = org.name, dict[str, Any](org=org)
        case ScopeKind.TEAM | ScopeKind.MEMBERS if team := work.teams.get(scope.id):
            name, owners = team.name, {"team": team}
        case ScopeKind.PROJECT if project := work.projects.get(scope.id):
            name, owners = str(project), {"team": project.team}
        case ScopeKind.USER if (team := work.teams.get(scope.id)) and (user := work.people.get(scope.person)):
            name, owners = f"{team}/{user.pk}", {"team": team, "user": user}
        case ScopeKind.KEY if key := work.keys.get(scope.id):
            name, owners = key.id, {"team": key.team, "key": key}
        case _:
            return None
    return {"kind": scope.kind, "scope": f"{scope.kind}:{name}", **owners}


def _draft(wanted: WantedBudget, place: dict[str, Any], stored: dict[tuple[str, str], Budget]) -> Budget:
    label = wanted.label
    # Neither of two periods is the stricter, so the new one holds beside the old.
    if (present := stored.get((wanted.model, label))) and present.period != wanted.period:
        label = f"{label} ({wanted.period})"
    draft = Budget(**place, model=wanted.model, label=label, period=wanted.period)
    draft.max_cost, draft.spent = nano(wanted.max_cost), nano(wanted.spent)
    draft.soft_limit = min(nano(wanted.soft_limit or 0), draft.max_cost) or None
    draft.ends_at = END_OF_GRANTS if wanted.period == Period.ONCE else None
    return draft


def _lower(work: Work, present: Budget, draft: Budget) -> None:
    if draft.max_cost < present.max_cost:
        services.set_budget(
            work.actor,
            kind=present.kind,
            name=present.name,
            model=present.model,
            label=present.label,
            period=present.period,
            max_cost=gpu_hours(draft.max_cost),
            soft_limit=gpu_hours(min(present.soft_limit or 0, draft.max_cost)),
            ends_at=present.ends_at,
        )
        work.report.change("Lowered budgets", _title(draft))


def _spend_to_carry(budgets: list[Budget], before: list[list[Any]], today: date) -> list[CarriedSpend]:
    """What each budget still lacks, on the first day of its period.

    The narrowest budget goes first, since what is carried for it counts in the wider ones too.
    """

    def first_day(budget: Budget) -> date:
        return today - AGE_OF_GRANTS_SPEND if budget.is_grant else days_of(budget.period, today)[0]

    carried, more = Counter[tuple[date, str, str]](), []
    for day, model, grant, cost in before:
        carried[date.fromisoformat(day), model, grant] += cost
    for budget in sorted(budgets, key=lambda budget: (bool(budget.model), first_day(budget)), reverse=True):
        start, code = first_day(budget), budget.label if budget.is_grant else ""
        counted = sum(
            cost
            for (day, model, grant), cost in carried.items()
            if (grant == code if code else day >= start and budget.model in ("", model))
        )
        if (lacking := budget.spent - counted) > 0:
            carried[start, budget.model, code] += lacking
            more.append(CarriedSpend(budget, start, budget.model, code, lacking))
    return more


def _title(budget: Budget) -> str:
    return f"{budget}: {_hours(budget.max_cost)} {'in all' if budget.is_grant else f'a {budget.period}'}"


def _hours(cost: int) -> str:
    return f"{gpu_hours(cost).normalize():f} GPU-hours"
