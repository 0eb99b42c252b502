"""A key's own list of models."""

import pytest
from django.core.exceptions import PermissionDenied, ValidationError

from accounts.actor import Actor
from accounts.services import renames
from accounts.services.restrictions import set_models
from tests.support.accounts import OPERATOR, make_key
from tests.support.configuration import model, pool


@pytest.fixture
def key(cast, configure):
    configure(pool(), *(model("http://127.0.0.1:1", name=name) for name in "abc"))
    return make_key(owner=cast.member)[0]


@pytest.mark.parametrize(("above", "below"), [("org_admin", "team_admin"), ("team_admin", "member")])
def test_the_list_can_be_tightened_and_never_lifted_from_below(cast, key, above, below):
    above, below = (Actor.for_user(getattr(cast, name)) for name in (above, below))
    set_models(above, key, ["a", "b"])
    for wider in ([], ["a", "c"]):
        with pytest.raises(ValidationError, match="allows only a, b"):
            set_models(below, key, wider)
    set_models(below, key, ["a"])
    assert key.allowed_models == ["a"]
    set_models(above, key, [])
    assert key.may_use("c")


def test_it_takes_only_the_teams_models_and_only_from_those_who_may_edit_the_key(cast, key):
    with pytest.raises(PermissionDenied):
        set_models(Actor.for_user(cast.other_team_admin), key, ["a"])
    set_models(OPERATOR, cast.nlp, ["a"])
    with pytest.raises(ValidationError, match="nlp may use only a"):
        set_models(OPERATOR, key, ["b"])


def test_it_follows_a_renamed_model(key):
    set_models(OPERATOR, key, ["a", "b"])
    renames.rename(OPERATOR, "model", "a", "z")
    key.refresh_from_db()
    assert [key.allowed_models, *key.bounds["models"].values()] == [["b", "z"]] * 2
