"""What a key's holder would be told, for tests that need no running gateway."""

from accounts import credentials
from accounts.callers import find_caller

NO_ROLE, LAPSED = "lost their role", "for 90 days"


def refusal_of(secret):
    """Empty if the key works."""
    caller = find_caller(credentials.digest(secret))
    return caller.why_suspended if caller else "unknown"
