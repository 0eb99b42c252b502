"""A scope is what a budget caps, written `kind:name`. A person's holds their ID, to outlast a rename."""

from accounts.models import Names
from budgets.ledger.record import Record


def scopes_of(record: Record) -> list[str]:
    """Every scope that the request counts under, narrowest first."""
    scopes = [f"key:{record.key}"]
    if record.user_id:
        scopes.append(f"user:{record.team}/{record.user_id}")
    if record.project:
        scopes.append(f"project:{record.team}/{record.project}")
    scopes += (f"team:{record.team}", f"org:{record.org}")
    if record.tags:
        scopes += [f"tag:{tag}" for tag in record.tags.split(",")]
    return scopes


# For each kind of scope that begins with an account's name, the kind of that account.
NAMED_AFTER = {"org": "org", "team": "team", "project": "team", "user": "team"}


def spellings_of(scope: str, names: Names) -> set[str]:
    """The scope under each name that its organisation or team has had."""
    kind, _, path = scope.partition(":")
    account, slash, rest = path.partition("/")
    return {f"{kind}:{name}{slash}{rest}" for name in names.every(NAMED_AFTER.get(kind, ""), account)}
