"""Settings for sessions and single sign-on. mozilla-django-oidc gets its own from accounts.identity.sso."""

IDENTITY_MIDDLEWARE: list[str] = []
IDENTITY_AUTHENTICATION = ["accounts.identity.authentication.SessionAuthentication"]
