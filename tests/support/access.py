"""What a key's holder would be told, for tests that need no running gateway."""

from accounts import credentials
from accounts.callers import find_callers

NO_ROLE, LAPSED = "lost their role", "for 90 days"


def caller_for(secret):
    """None if the secret is unknown, or someone has ended it."""
    digest = credentials.digest(secret)
    caller = find_callers({digest}).get(digest)
    return caller if caller and caller.valid_until else None


def refusal_of(secret):
    """Empty if the key works."""
    caller = caller_for(secret)
    return caller.why_suspended if caller else "unknown"
