"""The tags that a request's cost is reported and budgeted under."""

from accounts.callers import Caller
from proxy.errors import invalid
from proxy.exchange import Exchange

MAX_HEADER_TAGS = 8


def tags_of(exchange: Exchange, caller: Caller) -> list[str]:
    """The key's own tags, and those that the client chose from the allowed ones."""
    settings = exchange.config.tags
    header = exchange.header(settings.header.lower().encode()) if settings.header else ""
    chosen = {tag.strip() for tag in header.encode("latin-1").decode(errors="replace").split(",")} - {""}
    if len(chosen) > MAX_HEADER_TAGS or not chosen.issubset(settings.allowed):
        allowed = ", ".join(settings.allowed) or "none"
        raise invalid(None, f"{settings.header} takes up to {MAX_HEADER_TAGS} of these tags: {allowed}.")
    return sorted(chosen.union(caller.tags))
