"""A configuration in which north and south each have an identity provider of their own."""

import contextlib
from types import SimpleNamespace

import pytest

from accounts.services.tree import create_declared
from tests.support.accounts import OPERATOR
from tests.support.oidc import scripted_provider

SECRET = 'client_secret_file = "engine.key"'
CALLBACK = "https://llm.example/admin/callback"
TOP = 'master_key_file = "master.key"\ncache_salt_key_file = "salt.key"\n'


def scim_token(org):
    return f"test-scim-token-0123456789abcdefghijk-{org}"


def sso_block(issuer, role, extra=SECRET, callback=CALLBACK):
    client = f'issuer = "{issuer}"\nclient_id = "llmflow"\nredirect_url = "{callback}"'
    return f"sso {{\n{client}\n{extra}\nrole {{\n{role}\n}}\n}}\n"


def org_block(folder, name, team, issuer, *, extra="", home=None, gives=None):
    """Its group "lab" gives a role in `gives`, or else in its own team. `home` is its first name."""
    home, gives = home or name, gives or team
    (folder / f"{home}.token").write_text(scim_token(home))
    role = f'value = "lab"\nrole = "team_admin"\nteam = "{gives}"'
    sso = sso_block(issuer, role, f"{SECRET}\nassigns_names = true")
    return f"""
org "{name}" {{
  share   = 0.25
  domains = ["{home}.example"]
  team "{team}" {{}}
  {extra}
  {sso}
  jwt {{
    issuer        = "{issuer}"
    audience      = "llmflow"
    assigns_names = true
    map {{
      value = "lab"
      team  = "{gives}"
    }}
  }}
  scim {{
    token_file = "{home}.token"
    base_url   = "https://llm.example/scim/v2"
    group "Lab" {{ team = "{gives}" }}
  }}
}}
"""


@pytest.fixture
def providers(tmp_path):
    """North's, south's and the gateway's own, in whose group "lab" people are gateway admins."""
    with contextlib.ExitStack() as stack:
        north, south, own = (stack.enter_context(scripted_provider()) for _ in range(3))
        (tmp_path / "own.token").write_text(scim_token("own"))
        blocks = {
            "north": org_block(tmp_path, "north", "nlp", north.issuer),
            "south": org_block(tmp_path, "south", "chem", south.issuer),
            "own": sso_block(own.issuer, 'value = "lab"\nrole = "proxy_admin"')
            + 'scim { token_file = "own.token" }',
        }
        yield SimpleNamespace(
            north=north,
            south=south,
            own=own,
            file=lambda **changed: "\n".join([TOP, *(blocks | changed).values()]),
        )


@pytest.fixture
def institutions(db, configure, providers):
    create_declared(OPERATOR, configure(base=providers.file()))
    return providers
