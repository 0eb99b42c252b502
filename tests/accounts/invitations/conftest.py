import pytest

from accounts.invitations import guest_links
from tests.llmflow.console.conftest import world  # noqa: F401
from tests.support.mail import relay  # noqa: F401


@pytest.fixture(autouse=True)
def _no_requests_for_links(monkeypatch):
    monkeypatch.setattr(guest_links, "requests", guest_links.Requests())
