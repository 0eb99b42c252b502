"""A scope is what a budget caps, written `kind:name`. A person's holds their ID, to outlast a rename."""

from accounts.models import Names
from budgets.ledger.record import Record
from budgets.models import Adjustment


def scopes_of(record: Record | Adjustment) -> list[str]:
    """Every scope that it counts under, narrowest first. An adjustment may leave any column empty."""
    scopes = [f"key:{record.key}"] if record.key else []
    if record.user_id:
        scopes.append(f"user:{record.team}/{record.user_id}")
    elif isinstance(record, Record) and record.pseudonym:
        scopes.append(f"user:{record.team}/{record.pseudonym}")
    if record.project:
        scopes.append(f"project:{record.team}/{record.project}")
    if record.team:
        scopes.append(f"team:{record.team}")
    if record.org:
        scopes.append(f"org:{record.org}")
    if record.tags:
        scopes += [f"tag:{tag}" for tag in record.tags.split(",")]
    return scopes


# For each kind of scope that begins with an account's name, the kind of that account.
NAMED_AFTER = {"org": "org", "team": "team", "project": "team", "user": "team", "members": "team"}


def spellings_of(scope: str, names: Names) -> set[str]:
    """The scope under each name that its organisation or team has had."""
    kind, _, path = scope.partition(":")
    account, slash, rest = path.partition("/")
    return {f"{kind}:{name}{slash}{rest}" for name in names.every(NAMED_AFTER.get(kind, ""), account)}
