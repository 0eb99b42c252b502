import json
import re
from urllib.parse import urlencode

import schemathesis
from django.db import transaction
from hypothesis import HealthCheck, given, settings

from tests.support.accounts import make_key

EXAMPLES = 8


def test_no_generated_request_causes_a_server_error(master):
    schema = schemathesis.openapi.from_dict(master.get("/admin/openapi.json").json())
    existing = {"key_id": make_key()[0].id, "team": "nlp", "name": "member"}
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 30
    for operation in operations:
        # Generated names would only ever find a 404.
        path = re.sub(r"\{(\w+)\}", lambda match: existing.get(match[1], "absent"), operation.path)
        takes_input = operation.body or list(operation.query)
        for mode in schemathesis.GenerationMode if takes_input else ():
            fuzz(master, operation, path, mode)


def fuzz(client, operation, path, mode):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(generation_mode=mode))
    def call(case):
        body = case.body if isinstance(case.body, bytes) else json.dumps(case.body, default=str)
        query = urlencode(case.query or {}, errors="replace")
        with transaction.atomic():
            reply = client.generic(case.method, f"{path}?{query}", body, "application/json")
            transaction.set_rollback(True)
        assert reply.status_code < 500

    call()
