import re
import time
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from accounts.actor import Actor
from accounts.identity import session_store, sessions
from accounts.identity.models import Identity
from accounts.models import Key, Organisation, Project, Team, User
from accounts.services import people, roles, tokens, tree
from budgets import services
from budgets.ledger import store as ledger
from proxy import runtime
from proxy.gateway import Gateway
from tests.support.accounts import OPERATOR, make_key
from tests.support.configuration import model, pool
from tests.support.usage import record

ISSUER = "https://login.example"
# Nothing starts the gateway, so nothing calls these.
SETTINGS = [
    pool(),
    model("http://gpu.example"),
    model("http://gpu.example", name="coder"),
    'vault {\naddress = "https://vault.example"\ntoken_file = "engine.key"\n}',
    'key_rotation {\nvault_prefix = "secret/keys"\n}',
    f'jwt {{\nissuer = "{ISSUER}"\naudience = "llmflow"\nmap {{\nvalue = "lab"\nteam = "nlp"\n}}\n}}',
]


class Visitor:
    """Someone signed in to the console. Paths are relative to /console/."""

    def __init__(self, user=None):
        self.client = Client()
        self.client.post(f"/console/link/{session_store.create_login_link(OPERATOR, user)}")
        self.csrf_token = sessions.current(self.client.get("/console").wsgi_request).csrf_token
        self.cookie = "; ".join(f"{name}={cookie.value}" for name, cookie in self.client.cookies.items())

    def get(self, path, **query):
        return self.client.get(f"/console/{path}", query_params=query or None)

    def post(self, path, **fields):
        return self.client.post(f"/console/{path}", {"csrf_token": self.csrf_token, **fields})

    def confirm(self, path, **fields):
        """Posts a form and, if that gives a preview, confirms it."""
        response = self.post(path, **fields)
        plan = re.search(r'name="plan" value="(\w+)"', response.text)
        return self.post(path, **fields, plan=plan[1]) if plan else response


def secret_in(response):
    return re.search(r'<code id="secret">(.*?)</code>', response.text)[1]


def errors_in(response):
    assert response.status_code == 400
    return {field: " ".join(messages) for field, messages in response.context["form"].errors.items()}


def add_former_accounts(cast):
    """One of each kind that can be restored, and the member's link to a provider."""
    ended = {"name": "former", "disabled_at": timezone.now()}
    Organisation.objects.create(**ended)
    Team.objects.create(org=cast.north, **ended)
    Project.objects.create(team=cast.nlp, **ended)
    User.objects.create(**ended)
    Key.objects.create(id="jwt-former", team=cast.nlp, owner=cast.member, revoked_at=timezone.now())
    Identity.objects.create(issuer=ISSUER, subject="subject-1", user=cast.member)


@pytest.fixture
def world(cast, configure, tmp_path, monkeypatch):
    """The cast, and in team nlp one of everything."""
    monkeypatch.setattr(runtime, "running", Gateway(configure(*SETTINGS), tmp_path / "data", time.monotonic))
    cast.colleague = people.create_user(OPERATOR, "colleague")
    cast.role = roles.grant_role(OPERATOR, cast.colleague, "member", cast.nlp)
    cast.project = tree.create_project(OPERATOR, cast.nlp, "parser")
    cast.key, _ = make_key(owner=cast.member, name="notebook", expires_at=timezone.now() + timedelta(days=90))
    cast.token, _ = tokens.create_token(OPERATOR, cast.member)
    head = Actor.for_user(cast.org_admin)
    cast.budget = services.set_budget(head, kind="team", name="nlp", period="month", max_cost=10)
    cast.request = record(key=cast.key.id, user_id=cast.member.pk, cost=1000)
    ledger.store([cast.request])
    add_former_accounts(cast)
    cast.visit = lambda who=None: Visitor(who and getattr(cast, who))
    return cast
