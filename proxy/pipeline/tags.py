"""The tags that a request's cost is reported and budgeted under."""

from accounts.callers import Caller
from llmflow.core.config.schema.serving import Tags
from proxy.errors import invalid

MAX_HEADER_TAGS = 8


def tags_of(caller: Caller, asked: str, settings: Tags) -> str:
    """The key's own tags and those that the client chose from the allowed ones, as a record holds them."""
    chosen = {tag.strip() for tag in asked.split(",")} - {""}
    if len(chosen) > MAX_HEADER_TAGS:
        raise invalid(None, f"{settings.header} takes up to {MAX_HEADER_TAGS} tags.")
    # The allowed ones are not listed, since they may name other institutions' grants and projects.
    if refused := chosen.difference(settings.allowed):
        tag = repr(min(refused)[:64])
        raise invalid(None, f"{settings.header} may not hold the tag {tag}. Ask an admin which you may use.")
    return ",".join(sorted(chosen.union(caller.tags)))
