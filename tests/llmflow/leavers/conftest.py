from types import SimpleNamespace

import pytest

from accounts.identity import synthetic_keys
from accounts.identity.refusals import SignInRefused
from tests.accounts.identity.test_sso import Browser, block
from tests.accounts.scim.provider import Provider, scim_block
from tests.proxy.auth.test_access_tokens import jwt_block
from tests.support.mail import Relay
from tests.support.oidc import provider  # noqa: F401

ROLES = """
role {
  value = "lab"
  role  = "team_admin"
  team  = "nlp"
}
role {
  value = "lab"
  role  = "viewer"
  org   = "south"
}
"""


@pytest.fixture
def idp(cast, configure, provider, tmp_path):  # noqa: F811
    """One provider's three ways in. Each gives the group "lab" a role in nlp."""
    groups = scim_block(tmp_path, 'group "lab" { team = "nlp" }')
    relay = Relay()
    active = configure(block(provider, ROLES), jwt_block(provider), groups, relay.block)

    def call(**claims):
        """The team that an access token is charged to, or None if it is refused."""
        try:
            return synthetic_keys.caller_for(active.jwt, provider.claims(**claims)).team
        except SignInRefused:
            return None

    return SimpleNamespace(scim=Provider(), browser=lambda: Browser(provider), call=call, relay=relay)
