"""A change to very many keys is made in batches, and acts whole even if it is cut short."""

from collections import Counter

import pytest
from django.core.exceptions import ValidationError
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from accounts import audit, credentials
from accounts.actor import Actor
from accounts.models import AuditEntry, Key, RoleBinding, Team
from accounts.models.keys import TeamAccess
from accounts.services import people, restrictions, roles, tree, upkeep
from accounts.services.base import BATCH_SIZE
from llmflow.core.db.queries import run_query
from tests.support.access import refusal_of
from tests.support.accounts import OPERATOR
from tests.support.clock import eventually

SECRETS = [f"llmf-{number}" for number in range(BATCH_SIZE + 2)]
WAYS = {
    "person": (people.disable_user, "member", lambda cast: people.create_user(OPERATOR, "member")),
    "project": (tree.disable_project, "project", lambda cast: tree.create_project(OPERATOR, cast.nlp, "p")),
    "team": (tree.disable_team, "nlp", lambda cast: tree.create_team(OPERATOR, cast.north, "nlp")),
    "org": (tree.disable_org, "north", lambda cast: tree.create_org(OPERATOR, "north")),
}


@pytest.fixture
def cast(cast):
    """Nothing commits in these tests, so what would follow the first batch is lost, as in a crash."""
    cast.project = tree.create_project(OPERATOR, cast.nlp, "p")
    common = {
        "team": cast.nlp,
        "project": cast.project,
        "owner": cast.member,
        "required_access": TeamAccess.MAKE_KEYS,
    }
    Key.objects.bulk_create(Key(secret_hash=credentials.digest(secret), **common) for secret in SECRETS)
    return cast


def audited(action):
    return Counter(Counter(AuditEntry.objects.filter(action=action).values_list("target")).values())


@pytest.mark.parametrize(("disable", "name", "restore"), WAYS.values(), ids=WAYS)
def test_disabling_stops_every_key_at_once_and_restoring_brings_none_back(cast, disable, name, restore):
    with CaptureQueriesContext(connection) as queries:
        disable(OPERATOR, getattr(cast, name))
    assert len(queries) < 60
    assert Key.objects.live().count() == 2
    assert {refusal_of(secret) for secret in (*SECRETS[:2], *SECRETS[-2:])} == {"unknown"}
    with pytest.raises(ValidationError, match="still being ended"):
        restore(cast)
    upkeep.review_access()
    restore(cast)
    assert not Key.objects.live().exists()
    assert audited("key.revoked") == {1: len(SECRETS)}
    audit.verify()


def test_the_other_batches_follow_the_commit_in_the_actors_name(cast, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True):
        roles.remove_role(Actor.for_user(cast.team_admin), cast.member, "member", cast.nlp)
    assert not Key.objects.unsuspended().exists()
    assert AuditEntry.objects.filter(action="key.suspended", actor="team_admin").count() == len(SECRETS)


def test_a_role_on_a_disabled_team_counts_for_nothing_before_its_batch(cast):
    cast.nlp.disabled_at = cast.nlp.created_at
    cast.nlp.save()
    assert not Actor.for_user(cast.team_admin).roles
    upkeep.review_access()
    assert not RoleBinding.objects.filter(team=cast.nlp).exists()


def test_member_limits_that_were_cut_short_are_finished(cast):
    restrictions.set_member_limits(OPERATOR, cast.nlp, rpm=5)
    assert Key.objects.filter(rpm=None).count() == 2
    upkeep.review_access()
    assert set(Key.objects.values_list("rpm", flat=True)) == {5}
    assert audited("key.edited") == {1: len(SECRETS)}


async def test_a_running_gateway_reviews_access_as_a_job(gateway):
    await run_query(lambda: Team.objects.filter(name="nlp").update(disabled_at=timezone.now()))
    (job,) = (job for job in gateway.gateway.jobs._tasks if job.name == "review-access")
    job.wake()
    await eventually(lambda: run_query(lambda: not Key.objects.live().exists()))
