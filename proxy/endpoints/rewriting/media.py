"""Media inside a request: an engine would fetch any URL, and trust any cache ID."""

import re
from dataclasses import dataclass
from typing import Any

from llmflow.core.config.schema import Model
from proxy.endpoints.rewriting.isolation import CacheScope
from proxy.errors import invalid

# The fields of a message or content part that hold a URL, bare or as {"url": ...}.
_URL_FIELDS = frozenset({"url", "image_url", "audio_url", "video_url", "file_url"})
# Those that hold more parts. Tool arguments and schemas are the client's own data, and are not entered.
_NESTING_FIELDS = frozenset({"content", "output", "source", "input_audio", "input_video"})
_FIELDS = _URL_FIELDS | _NESTING_FIELDS | {"uuid", "data"}

# Strict on purpose: URL parsers disagree about backslashes, user names and white space.
_REMOTE_URL = re.compile(r"https?://(?P<host>[a-z0-9.-]+)(?::[0-9]{1,5})?(?:[/?][^\s\\]*)?", re.IGNORECASE)
_SCHEME = re.compile(r"\s*(?:https?|file)://", re.IGNORECASE)


@dataclass(slots=True)
class Media:
    items: int = 0
    inline_bytes: int = 0


def screen_media(contents: list[Any], model: Model, scope: CacheScope | None) -> Media:
    """Refuses URLs on hosts that the model does not list, and scopes each `uuid` in place."""
    media = Media()
    pending = [contents]
    while pending:
        for node in pending.pop():
            if isinstance(node, list):
                pending.append(node)
            elif isinstance(node, dict):
                pending.append(_screen_part(node, media, model, scope))
    return media


def _screen_part(part: dict[str, Any], media: Media, model: Model, scope: CacheScope | None) -> list[Any]:
    """Returns what is nested in the part."""
    nested = []
    for field in _FIELDS.intersection(part):
        value = part[field]
        if field == "uuid":
            _scope_uuid(part, scope)
        elif not isinstance(value, str):
            nested.append(value)
        elif field in _URL_FIELDS or (field == "data" and _SCHEME.match(value)):
            _check_url(value, media, model)
        elif field == "data" and part.get("type") != "text":
            media.items += 1
            media.inline_bytes += len(value)
    return nested


def _scope_uuid(part: dict[str, Any], scope: CacheScope | None) -> None:
    if part["uuid"] is None:
        return
    if not isinstance(part["uuid"], str):
        raise invalid("uuid", 'A media "uuid" must be a string.')
    if scope:
        part["uuid"] = scope.media_id(part["uuid"])


def _check_url(url: str, media: Media, model: Model) -> None:
    media.items += 1
    # An empty URL goes with a `uuid`, and refers to media sent earlier.
    if not url or url.startswith("data:"):
        media.inline_bytes += len(url)
        return
    match = _REMOTE_URL.fullmatch(url)
    if not match or match["host"].lower() not in map(str.lower, model.media_hosts):
        hosts = f", or link to one of: {', '.join(model.media_hosts)}" if model.media_hosts else ""
        raise invalid("url", f"This media URL is not allowed. Send the media inline as a data: URL{hosts}.")
