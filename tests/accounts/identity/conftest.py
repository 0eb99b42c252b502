from tests.support.oidc import provider  # noqa: F401
from tests.support.providers import institutions, providers  # noqa: F401
