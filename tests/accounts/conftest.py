from tests.support.open_requests import idle_gateway  # noqa: F401
from tests.support.vault import vault, vault_server  # noqa: F401
