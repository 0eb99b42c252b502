import pytest

from accounts.services.tree import create_declared
from tests.accounts.scim.provider import Provider, scim_block
from tests.support.accounts import OPERATOR


@pytest.fixture
def idp(db, configure, tmp_path):
    create_declared(OPERATOR, configure(scim_block(tmp_path)))
    return Provider()
