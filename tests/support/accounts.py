"""The accounts that tests share, and a client for the admin API."""

from types import SimpleNamespace

import pytest
from rest_framework.test import APIClient

from accounts.actor import Actor
from accounts.models import Organisation, RoleBinding, Team, User
from accounts.services.keys import create_key
from accounts.services.tree import create_declared
from tests.support.configuration import MASTER_KEY

OPERATOR = Actor.operator()

# Each person is named after their one role. Those with "other" in the name belong to south.
PEOPLE = {
    "proxy_admin": ("proxy_admin", None, None),
    "proxy_viewer": ("proxy_viewer", None, None),
    "org_admin": ("org_admin", "north", None),
    "org_viewer": ("viewer", "north", None),
    "team_admin": ("team_admin", None, "nlp"),
    "team_viewer": ("viewer", None, "nlp"),
    "member": ("member", None, "nlp"),
    "other_org_admin": ("org_admin", "south", None),
    "other_team_admin": ("team_admin", None, "chem"),
    "other_member": ("member", None, "chem"),
}


def make_key(team="nlp", **fields):
    """Returns the key and its secret."""
    return create_key(OPERATOR, team=Team.objects.get(name=team), **fields)


def make_cast():
    """Every organisation, team and person by name, once the declared accounts exist."""
    named = {node.name: node for node in [*Organisation.objects.all(), *Team.objects.select_related("org")]}
    for name, (role, org, team) in PEOPLE.items():
        named[name] = User.objects.create(name=name)
        RoleBinding.objects.create(user=named[name], role=role, org=named.get(org), team=named.get(team))
    return SimpleNamespace(**named)


def api_client(token):
    return APIClient(headers={"authorization": f"Bearer {token}"})


@pytest.fixture
def cast(db, configure):
    create_declared(OPERATOR, configure())
    return make_cast()


@pytest.fixture
def master(cast):
    return api_client(MASTER_KEY)
