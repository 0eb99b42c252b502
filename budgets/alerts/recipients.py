"""Whom an alert is mailed to, and each person's choice of alerts."""

from collections.abc import Collection

from django.db import transaction

from accounts.models import User
from budgets.admins import Admins
from budgets.models import Alert, Budget, MutedAlert, ScopeKind

Topic = MutedAlert.Topic

_TOPICS = {
    Alert.Event.SOFT_LIMIT: Topic.NEARLY_SPENT,
    Alert.Event.NEARLY_SPENT: Topic.NEARLY_SPENT,
    Alert.Event.EXHAUSTED: Topic.SPENT,
    Alert.Event.GRANT_EXPIRING: Topic.GRANT_EXPIRING,
}


def people_to_tell(budget: Budget, event: str) -> list[User]:
    """The person whom it limits, and the admins above it as far as the nearest who may raise it."""
    owner = budget.user or (budget.key.owner if budget.key else None)
    people = {owner} if owner else set()
    # One form gives a class hundreds of these, which its admins see together on the overview.
    if not budget.default_id:
        admins = Admins([budget])
        for authority, level in admins.of(budget).items():
            people.update(level)
            if authority >= admins.needed[budget.pk]:
                break
    muted = MutedAlert.objects.filter(user__in=people)
    silenced = set(muted.filter(topic=_TOPICS[Alert.Event(event)]).values_list("user", flat=True))
    if budget.kind in (ScopeKind.USER, ScopeKind.KEY):
        silenced.update(muted.filter(topic=Topic.OTHERS).exclude(user=owner).values_list("user", flat=True))
    return [person for person in people if person.pk not in silenced]


def topics_of(user: User) -> list[str]:
    """What the person is mailed about. That is everything until they choose."""
    muted = set(user.muted_alerts.values_list("topic", flat=True))
    return [topic for topic in Topic.values if topic not in muted]


@transaction.atomic
def choose_topics(user: User, topics: Collection[str]) -> None:
    user.muted_alerts.filter(topic__in=topics).delete()
    muted = [MutedAlert(user=user, topic=topic) for topic in Topic.values if topic not in topics]
    MutedAlert.objects.bulk_create(muted, ignore_conflicts=True)
