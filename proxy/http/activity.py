"""What an actor may see of the open requests on all replicas, and of who has lately used most."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from accounts.actor import Actor
from accounts.models import Names, User
from budgets.reports.last_minutes import last_minutes
from proxy.http import replicas
from proxy.pipeline.census import STATES, SeenRequest, Selection, Sender, weight

HEAVIEST_USERS = 10
KEYS_OF_EACH = 5


@dataclass
class HeavyUser:
    """A person in one team, or a key that has no owner."""

    org: str
    team: str
    user_id: int
    # The requests that have `ended` and those in each state, the slots held, and all their tokens and cost.
    sums: Counter[str] = field(default_factory=Counter)
    by_key: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def keys(self) -> list[str]:
        """The heaviest, and first those with open requests, since those are the ones to stop."""

        def rank(key: str) -> tuple[int, ...]:
            return any(self.by_key[key][state] for state in STATES), *weight(self.by_key[key])

        return heapq.nlargest(KEYS_OF_EACH, self.by_key, key=rank)


class Activity(NamedTuple):
    requests: list[SeenRequest]
    # How many are in each state, listed or not.
    counts: dict[str, int]
    heaviest: list[HeavyUser]
    # The names of the people in both lists, by their IDs.
    people: dict[int, str]
    missing_replicas: int


def activity_seen_by(actor: Actor, limit: int, state: str = "", **filters: str) -> Activity:
    """`filters` are those of `selection_for`. The state narrows only the requests that are listed."""
    names = Names.load()
    selection = selection_for(actor, names, **filters)
    # Before the open ones, or a request that ends in between would count twice.
    used = [
        (sender, {"ended": row.requests, "tokens": row.tokens, "cost": row.cost})
        for row in last_minutes.read()
        if selection.has(sender := Sender(*row[:4]), row.model)
    ]
    answers, missing = replicas.ask_all("list", selection, state or None, limit)
    used += [(Sender(*sender), sums) for answer in answers for *sender, sums in answer["senders"]]
    seen = (SeenRequest(**request) for answer in answers for request in answer["requests"])
    requests = heapq.nsmallest(limit, seen, key=lambda request: request.place)
    heaviest = _heaviest(used, names)
    user_ids = {request.user_id for request in requests} | {user.user_id for user in heaviest}
    return Activity(
        requests=[under_current_names(request, names) for request in requests],
        counts={each: sum(answer["counts"].get(each, 0) for answer in answers) for each in STATES},
        heaviest=heaviest,
        people=dict(User.objects.filter(pk__in=user_ids).values_list("pk", "name")),
        missing_replicas=missing,
    )


def selection_for(
    actor: Actor, names: Names, org: str = "", team: str = "", user: str = "", key: str = "", model: str = ""
) -> Selection:
    """An open request can be seen by those who will be able to see its record."""

    def typed(kind: str, name: str) -> list[str] | None:
        return [each.lower() for each in names.every(kind, name, name.lower())] if name else None

    return Selection(
        readable_orgs=None if actor.sees_everything else sorted(names.every("org", *actor.readable_orgs)),
        readable_teams=sorted(names.every("team", *actor.readable_teams)),
        reader_id=actor.user_id,
        orgs=typed("org", org),
        teams=typed("team", team),
        models=typed("model", model),
        key=key or None,
        # Nobody has a negative ID, so an unknown name matches nothing.
        user_id=(User.objects.named(user).values_list("pk", flat=True).first() or -1) if user else None,
    )


def under_current_names(request: SeenRequest, names: Names) -> SeenRequest:
    org, team = names.current("org", request.org), names.current("team", request.team)
    return replace(request, org=org, team=team, model=names.current("model", request.model))


def _heaviest(used: Iterable[tuple[Sender, dict[str, int]]], names: Names) -> list[HeavyUser]:
    users: dict[tuple[str, int | str], HeavyUser] = {}
    for sender, sums in used:
        team = names.current("team", sender.team)
        if (who := (team, sender.user_id or sender.key)) not in users:
            users[who] = HeavyUser(names.current("org", sender.org), team, sender.user_id)
        users[who].sums.update(sums)
        users[who].by_key[sender.key].update(sums)
    return heapq.nlargest(HEAVIEST_USERS, users.values(), key=lambda user: weight(user.sums))
