import subprocess
import sys

import httpx2
import pytest
from scim2_client.engines.httpx2 import SyncSCIMClient
from scim2_tester import Status, check_server

from tests.accounts.scim.provider import BASE_URL, Provider, scim_block
from tests.support.providers import TOP, org_block, scim_token


@pytest.mark.parametrize("whose", ["own", pytest.param("north", marks=pytest.mark.long)])
def test_scim2_tester_finds_nothing_wrong(idp, configure, tmp_path, whose):
    if whose == "north":
        idp.group("Lab", idp.user("ada"))
        configure(
            scim_block(tmp_path), base=TOP + org_block(tmp_path, "north", "nlp", "https://login.example")
        )
        idp = Provider(scim_token("north"))

    def forward(request):
        path = request.url.raw_path.decode().removeprefix("/scim/v2/")
        answer = idp.send(request.method, path, request.content)
        return httpx2.Response(answer.status_code, headers=dict(answer.headers), content=answer.content)

    with httpx2.Client(base_url=BASE_URL, transport=httpx2.MockTransport(forward)) as client:
        results = check_server(SyncSCIMClient(client), seed=1)

    fine = (Status.SUCCESS, Status.COMPLIANT, Status.ACCEPTABLE)
    assert [
        (result.status, result.title, result.reason) for result in results if result.status not in fine
    ] == []
    assert len(results) > 100


def test_the_gateway_starts_and_reconciles_without_importing_pydantic():
    program = (
        "import sys, django; django.setup(); import llmflow.asgi, llmflow.urls, accounts.scim.reconcile;"
        "print([name for name in ('pydantic', 'scim2_models', 'django_scim.views') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "[]", done.stderr
