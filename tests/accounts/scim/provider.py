"""An identity provider's side of SCIM."""

import json
from urllib.parse import urlencode

from django.test import Client

TOKEN = "test-scim-token-0123456789abcdefghijk"
BASE_URL = "https://llm.example/scim/v2"
USER = "urn:ietf:params:scim:schemas:core:2.0:User"
GROUP = "urn:ietf:params:scim:schemas:core:2.0:Group"
ENTERPRISE = "urn:ietf:params:scim:schemas:extension:enterprise:2.0:User"
PATCH = "urn:ietf:params:scim:api:messages:2.0:PatchOp"
ERROR = "urn:ietf:params:scim:api:messages:2.0:Error"

MAPPINGS = """
group "Lab NLP" { team = "nlp" }
group "Lab NLP Leads" {
  team = "nlp"
  role = "team_admin"
}
"""


def scim_block(folder, mappings=MAPPINGS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "scim.token").write_text(TOKEN + "\n")
    return f'scim {{\ntoken_file = "scim.token"\nbase_url = "{BASE_URL}"\n{mappings}\n}}\n'


def op(verb, path=None, value=...):
    return {"op": verb} | ({"path": path} if path else {}) | ({} if value is ... else {"value": value})


def listed(*ids):
    return [{"value": scim_id} for scim_id in ids]


def refusal(response):
    """The status and scimType, once the body is known to be a SCIM error."""
    body = response.json()
    assert response["Content-Type"] == "application/scim+json"
    assert (body["schemas"], body["status"]) == ([ERROR], str(response.status_code))
    assert body["detail"]
    return response.status_code, body.get("scimType")


class Provider:
    def __init__(self, token=TOKEN):
        self.client = Client(enforce_csrf_checks=True, headers={"authorization": f"Bearer {token}"})

    def send(self, method, path, body=b"", **headers):
        data = body if isinstance(body, bytes) else json.dumps(body)
        return self.client.generic(method, f"/scim/v2/{path}", data, "application/scim+json", headers=headers)

    def get(self, path, **parameters):
        return self.send("GET", f"{path}?{urlencode(parameters)}")

    def patch(self, path, *operations, **headers):
        return self.send("PATCH", path, {"schemas": [PATCH], "Operations": operations}, **headers)

    def change(self, path, *operations):
        response = self.patch(path, *operations)
        assert response.status_code in (200, 204), response.content
        return self.get(path).json()

    def user(self, name, /, **attributes):
        return self._create("Users", {"schemas": [USER], "userName": name, **attributes})

    def group(self, name, *members):
        return self._create("Groups", {"schemas": [GROUP], "displayName": name, "members": listed(*members)})

    def members(self, group):
        return [member["value"] for member in self.get(f"Groups/{group}").json().get("members", [])]

    def _create(self, path, body):
        response = self.send("POST", path, body)
        assert response.status_code == 201, response.content
        return response.json()["id"]
