"""The tags that a request's cost is reported and budgeted under."""

from accounts.callers import Caller
from llmflow.core.config.schema.serving import Tags
from proxy.errors import invalid

MAX_HEADER_TAGS = 8


def tags_of(caller: Caller, asked: str, settings: Tags) -> str:
    """The key's own tags and those that the client chose from the allowed ones, as a record holds them."""
    chosen = {tag.strip() for tag in asked.split(",")} - {""}
    if len(chosen) > MAX_HEADER_TAGS or not chosen.issubset(settings.allowed):
        allowed = ", ".join(settings.allowed) or "none"
        raise invalid(None, f"{settings.header} takes up to {MAX_HEADER_TAGS} of these tags: {allowed}.")
    return ",".join(sorted(chosen.union(caller.tags)))
