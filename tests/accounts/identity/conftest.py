from tests.support.oidc import provider  # noqa: F401
