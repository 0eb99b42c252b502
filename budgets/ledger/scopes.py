"""A scope is what a budget caps, written `kind:name`. A person's holds their ID, to outlast a rename."""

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
