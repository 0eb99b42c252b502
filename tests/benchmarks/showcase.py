"""Made-up accounts and a month of their history, for the screenshots. Django must be set up first."""

import random
import time
from datetime import timedelta

from django.core.management import call_command
from django.db.models import F
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import Key, Team
from accounts.services import keys, people, restrictions, roles, tree
from budgets import services
from budgets.ledger import Record
from budgets.ledger.store import store
from budgets.models import Budget, Rollup, ScopeSpend, TeamRollup
from budgets.models.usage import SUMS
from budgets.money import NANO, Tokens, cost_of
from budgets.periods import DAY, HOUR, as_datetime
from budgets.reports.scope_spend import spend_by_period
from llmflow.core import config
from proxy.models import ShareHour

OPERATOR = Actor.operator()
# Each record stands for this many in the sums, so that the month is a busy one and yet quick to make.
SCALE = 311
# How busy each team is, and how full its budget.
TEAMS = {
    "nlp": (10, 0.93),
    "genomics": (8, 0.71),
    "vision": (6, 0.58),
    "radiology": (5, 0.66),
    "climate": (4, 0.41),
    "teaching": (3, 1.01),
    "linguistics": (2, 0.22),
    "materials": (2, 0.35),
    "trials": (1, 0.12),
}
PURPOSES = ["notebook", "evaluation", "annotation-pipeline", "editor-plugin"]


def seed():
    """Returns a secret for each team, and the path of one page of each kind."""
    call_command("migrate", verbosity=0)
    tree.create_declared(OPERATOR, config.current())
    dice = random.Random(6)
    secrets = {name: staff(Team.objects.get(name=name), place) for place, name in enumerate(TEAMS)}
    records = list(history(dice))
    for first in range(0, len(records), 500):
        store(records[first : first + 500])
    for table in (Rollup, TeamRollup):
        table.objects.update(**{name: F(name) * SCALE for name in SUMS})
    ScopeSpend.objects.update(cost=F("cost") * SCALE)
    Key.objects.update(last_used_at=timezone.now())
    set_budgets()
    ShareHour.objects.bulk_create(shares(dice))
    slow = max(records, key=lambda record: record.queue_ms)
    sections = [
        "fair-share",
        "usage",
        "requests",
        "models",
        "playground",
        "keys",
        "budgets",
        "teams",
        "people",
    ]
    pages = {name: name for name in [*sections, "audit", "sign-in"]} | {
        "overview": "",
        "org": "orgs/university",
        "team": "teams/nlp",
        "team-people": "teams/nlp/people",
        "person": "people/member-1",
        "key": f"keys/{slow.key}",
        "new-key": "new/key?team=nlp",
        "disable": "teams/nlp/disable",
        "budget": f"budgets/{Budget.objects.first().pk}",
        "request": f"requests/{slow.id}",
    }
    return secrets, pages


def staff(team, place):
    lead = people.create_user(OPERATOR, f"{team}-lead")
    roles.grant_role(OPERATOR, lead, "team_admin", team)
    admin = Actor.for_user(lead, "console")
    projects = [tree.create_project(admin, team, name) for name in ("grant-2026", "pilot")]
    restrictions.set_member_limits(admin, team, rpm=600, max_keys=5)
    for number, purpose in enumerate(PURPOSES):
        member = people.create_user(OPERATOR, f"member-{len(PURPOSES) * place + number + 1}")
        roles.grant_role(admin, member, "member", team)
        expires_at = timezone.now() + timedelta(days=4 + 2 * place) if number == 1 else None
        fields = {"project": projects[number % 2], "name": purpose, "expires_at": expires_at}
        keys.create_key(Actor.for_user(member, "console"), team=team, **fields)
    return keys.create_key(admin, team=team, name="shared-service")[1]


def history(dice):
    now, models = time.time(), list(config.current().models.values())
    for key in Key.objects.select_related("team__org", "project").order_by("created_at"):
        for days_ago in range(35):
            weekend = as_datetime(now - days_ago * DAY).weekday() >= 5
            activity = TEAMS[key.team.name][0] * (0.45 if weekend else 1) * (1.3 - days_ago / 60)
            for _ in range(round(activity * dice.uniform(0.5, 1.3))):
                moment = now - days_ago * DAY - dice.uniform(0, now % DAY)
                yield request(dice, key, dice.choices(models, (5, 3, 2))[0], moment)


def request(dice, key, model, moment):
    tokens = Tokens(prompt := dice.randint(200, 4000), dice.randint(50, 900), prompt // 3)
    borrowed = dice.random() < 0.15
    queued = dice.randint(300, 6000) if borrowed else dice.randint(0, 4)
    record = Record(
        id=f"req_{int(moment * 1000):012x}{dice.getrandbits(80):020x}",
        finished_at=moment,
        org=key.team.org.name,
        team=key.team.name,
        project=key.project.name if key.project else "",
        key=key.id,
        user_id=key.owner_id or 0,
        endpoint="chat",
        model=model.name,
        pool=model.pool,
        streamed=True,
        sequences=1,
    )
    if (luck := dice.random()) < 0.012:
        record.outcome, record.status, record.error_code = "refused", 429, "rate_limit_exceeded"
        return record
    record.upstream, record.attempts, record.borrowed = next(iter(model.upstreams)), 1, borrowed
    record.priority, record.queue_ms, record.first_token_ms = 10 * borrowed, queued, queued + prompt // 8
    record.total_ms = record.first_token_ms + 18 * tokens.completion
    record.prompt_tokens, record.completion_tokens, record.cached_tokens = tokens
    record.cost = cost_of(tokens, model.cost)
    if luck > 0.998:
        record.outcome, record.status, record.error_code = "partial", 502, "upstream_error"
    return record


def set_budgets():
    for team, (_, fullness) in TEAMS.items():
        limit = max(1, int(spend_by_period(f"team:{team}", time.time())["month"] / NANO / fullness))
        services.set_budget(
            OPERATOR, kind="team", name=team, period="month", max_cost=limit, soft_limit=limit * 4 // 5
        )


def shares(dice):
    active, today = config.current(), time.time() // DAY * DAY
    for pool in active.pools.values():
        for days_ago in range(35):
            demand = {
                org: float(org_.share) * pool.capacity * dice.uniform(8, 16) * HOUR
                for org, org_ in active.orgs.items()
            }
            lent = {org: entitled * dice.uniform(0.05, 0.3) for org, entitled in demand.items()}
            for (org, entitled), borrowed in zip(demand.items(), reversed(lent.values()), strict=True):
                received = entitled * dice.uniform(0.992, 1) + borrowed
                amounts = {
                    "entitled": entitled,
                    "received": received,
                    "lent": lent[org],
                    "borrowed": borrowed,
                }
                start = as_datetime(today - days_ago * DAY)
                yield ShareHour(start=start, day=start.date(), pool=pool.name, org=org, **amounts)
