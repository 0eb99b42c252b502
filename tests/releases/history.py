"""Two days in the life of an installation, which leave some of everything that llmflow stores."""

from aiohttp import web

from tests.support.engine import answer

FIRST_DAY, SECOND_DAY = "2026-09-30T21:40:00+00:00", "2026-10-14T09:20:00+00:00"
SOUTH = "Université Sud"
ROLES = {
    "root": {"role": "proxy_admin"},
    "auditor": {"role": "proxy_viewer"},
    "dean": {"role": "org_admin", "org": "north"},
    "lead": {"role": "team_admin", "team": "nlp"},
    "zoe@north.example": {"role": "member", "team": "nlp"},
    "leaver": {"role": "member", "team": "vision"},
    "bursar": {"role": "viewer", "org": SOUTH},
    "guest": {"role": "viewer", "team": "robots"},
}
SCIM_SCHEMA = "urn:ietf:params:scim:schemas:core:2.0:"


class History:
    def __init__(self, installation, engine):
        self._installation, self._engine, self._admin = installation, engine, installation.admin
        # Secrets, and the IDs of keys, by a name that says what became of each.
        self.keys, self.key_ids, self.tokens, self.cookies = {}, {}, {}, {}
        self.request_ids = []

    def first_day(self):
        self._add_organisations()
        self._add_people()
        self._provision_people()
        self._add_keys()
        self._add_budgets()
        for name in self.keys:
            self._chat(name, 200, model="default")
        self._installation.wait_for_records(self.request_ids)

    def second_day(self):
        self._end_credentials()
        self._sign_in()
        increase = {"kind": "team", "name": "nlp", "amount": 2.5, "expires_at": "2026-10-20T12:00:00Z"}
        self._admin("POST", "budgets/increase", **increase)
        self.send_requests()
        self._chat("exhausted", 200)
        self._chat("exhausted", 429)
        self._installation.wait_for_records(self.request_ids)

    def send_requests(self):
        self._chat("owned", 200, headers={"x-tags": "paper"})
        self._chat("owned", 200, stream=True)
        self._chat("plain", 200, model="lab/bulk", n=2)
        self._chat("plain", 404, model="missing")
        self._chat("plain", 400, reply=_engine_refusal)
        self._chat("plain", 200, reply=_answer_without_counts)
        self._chat("borrower", 200, stream=True)
        self._chat("borrower", 404, model="lab/bulk")

    def _chat(self, key, status, reply=None, **fields):
        # Each request has counts of its own, so that no two records could be swapped unnoticed.
        number = len(self.request_ids)
        self._engine.reply = reply or answer(prompt=100 + 7 * number, completion=3 + number, cached=number)
        response = self._installation.chat(self.keys[key], **fields)
        assert response.status_code == status, (key, response.text)
        self.request_ids.append(response.headers["x-request-id"])

    def _add_organisations(self):
        for org in ("east", "closed"):
            self._admin("POST", "orgs", name=org)
        for team, org in {"robots": "east", "disbanded": "north", "last lab": "closed"}.items():
            self._admin("POST", "teams", name=team, org=org)
        for team, project in [("nlp", "parser"), ("nlp", "finished"), ("chem", "parser")]:
            self._admin("POST", f"teams/{team}/projects", name=project)
        self._admin("PUT", "teams/robots/models", models=["chat"])
        self._admin("PUT", "teams/nlp/member-limits", rpm=600, tpm=900_000, max_inflight=8, max_keys=5)
        self._admin("PUT", "allowlists", kind="org", name="north", cidrs=["127.0.0.0/8", "2001:db8::/32"])
        self._admin("PUT", "allowlists", kind="team", name="robots", cidrs=["127.0.0.1", "192.0.2.0/24"])

    def _add_people(self):
        for name, role in ROLES.items():
            self._admin("POST", "users", name=name)
            self._admin("PUT", f"users/{name}/roles", **role)
            self._add_token(name, name)
        self._admin("PUT", "users/zoe@north.example/roles", role="viewer", team="chem")
        self._admin("PUT", "users/lead/identities", issuer="https://id.example", subject="248289761001")
        self._add_token("expired", "lead", expires_at="2026-10-02")
        self._add_token("expiring", "lead", expires_at="2026-12-01T08:30:00+02:00")
        self._revoked_token = self._add_token("revoked", "lead")

    def _add_token(self, name, user, **fields):
        token = self._admin("POST", f"users/{user}/tokens", name=name, **fields)
        self.tokens[name] = token["token"]
        return token["id"]

    def _scim(self, method, path, body=None):
        headers = self._installation.bearer("scim.token") | {"content-type": "application/scim+json"}
        reply = self._installation.client.request(method, f"/scim/v2/{path}", json=body, headers=headers)
        assert reply.is_success, reply.text
        return reply.json()["id"] if reply.content else None

    def _provision_people(self):
        ids = self._scim_ids = {
            name: self._scim("POST", "Users", _scim_user(name))
            for name in ("student", "postdoc", "suspended", "deleted")
        }
        students = self._add_group("Students", [ids["student"], ids["suspended"], ids["deleted"]])
        self._add_group("Lab NLP", [students, ids["postdoc"]])
        self._add_group("Chem Leads", [ids["postdoc"]])

    def _add_group(self, name, member_ids):
        members = [{"value": id} for id in member_ids]
        return self._scim(
            "POST", "Groups", {"schemas": [f"{SCIM_SCHEMA}Group"], "displayName": name, "members": members}
        )

    def _add_keys(self):
        wanted = {
            "plain": {"team": "vision"},
            "owned": {
                "team": "nlp",
                "project": "parser",
                "owner": "zoe@north.example",
                "tags": ["course", "thèse"],
            },
            "limited": {"team": "chem", "project": "parser", "rpm": 90, "tpm": 50_000, "max_inflight": 3},
            "borrower": {"team": "robots"},
            "exhausted": {"team": "chem"},
            "expiring": {"team": "nlp", "expires_at": "2027-01-01"},
            "expired": {"team": "nlp", "expires_at": "2026-10-07T12:00:00.123456Z"},
            "revoked": {"team": "nlp"},
            "replaced": {"team": "nlp"},
            "in grace": {"team": "nlp"},
            "scheduled": {"team": "nlp"},
            "elsewhere": {"team": "chem"},
            "of a finished project": {"team": "nlp", "project": "finished"},
            "of a disbanded team": {"team": "disbanded"},
            "of a closed organisation": {"team": "last lab"},
            "of a leaver": {"team": "vision", "owner": "leaver"},
            "of a student": {"team": "nlp", "owner": "student"},
            "of a suspended person": {"team": "nlp", "owner": "suspended"},
            "of a deleted person": {"team": "nlp", "owner": "deleted"},
        }
        for name, fields in wanted.items():
            key = self._admin("POST", "keys", name=name, **fields)
            self.keys[name], self.key_ids[name] = key["key"], key["id"]
        self._admin("PATCH", f"keys/{self.key_ids['limited']}", name='=l\'été, "100%" \\ 鍵', rpm=120)
        schedule = {"every": "2160h", "grace_period": "90m", "target": "vault:secret/keys/nlp/app#key"}
        self._admin("PUT", f"keys/{self.key_ids['scheduled']}/rotation", **schedule)

    def _add_budgets(self):
        for kind, name, period, fields in [
            ("org", "north", "month", {"max_cost": 1000, "soft_limit": 800}),
            ("team", "nlp", "week", {"max_cost": 50.125, "soft_limit": 0.0001}),
            ("team", "vision", "month", {"max_cost": 7, "model": "lab/bulk"}),
            ("project", "nlp/parser", "month", {"max_cost": 20}),
            ("user", "nlp/zoe@north.example", "day", {"max_cost": 1.000000001}),
            ("key", self.key_ids["exhausted"], "month", {"max_cost": 0.000001}),
            ("tag", "course", "month", {"max_cost": 10**9}),
        ]:
            self._admin("PUT", "budgets", kind=kind, name=name, period=period, **fields)

    def _end_credentials(self):
        for name, fields in {"replaced": {}, "in grace": {"grace_period": "48h"}}.items():
            rotated = self._admin("POST", f"keys/{self.key_ids[name]}/rotate", **fields)
            self.keys[f"successor of {name}"] = rotated["key"]
        self._admin("PUT", "allowlists", kind="key", name=self.key_ids["elsewhere"], cidrs=["192.0.2.7"])
        for path in [
            f"keys/{self.key_ids['revoked']}",
            f"users/lead/tokens/{self._revoked_token}",
            "teams/nlp/projects/finished",
            "teams/disbanded",
            "orgs/closed",
            "users/leaver",
        ]:
            self._admin("DELETE", path)
        self._scim("PUT", f"Users/{self._scim_ids['suspended']}", _scim_user("suspended") | {"active": False})
        self._scim("DELETE", f"Users/{self._scim_ids['deleted']}")

    def _sign_in(self):
        client = self._installation.client
        for user in ("lead", "dean"):
            reply = client.post("/console/sign-in", data={"secret": self.tokens[user]})
            self.cookies[user] = reply.headers["set-cookie"].partition(";")[0]
            client.cookies.clear()
        headers = {"cookie": self.cookies["dean"]}
        headers["x-csrf-token"] = client.get("/admin/session", headers=headers).json()["csrf_token"]
        client.post("/admin/logout", headers=headers).raise_for_status()


def _scim_user(name):
    return {
        "schemas": [f"{SCIM_SCHEMA}User"],
        "userName": name,
        "externalId": f"directory-{name}",
        "name": {"givenName": name.title(), "familyName": "Example"},
        "emails": [{"value": f"{name}@north.example", "type": "work", "primary": True}],
        "active": True,
    }


async def _engine_refusal(request):
    return web.json_response({"error": {"message": "The prompt is too long."}}, status=400)


async def _answer_without_counts(request):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    return web.json_response({"model": "smollm2", "choices": [choice]})
