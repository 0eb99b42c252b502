"""Settings for sessions and single sign-on."""

IDENTITY_MIDDLEWARE: list[str] = []
IDENTITY_AUTHENTICATION: list[str] = []
