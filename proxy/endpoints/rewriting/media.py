"""Screens and sizes what messages hold. An engine would fetch any URL, and trust any cache ID."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import orjson

from llmflow.core.config.schema import Model
from proxy.endpoints.rewriting.isolation import CacheScope
from proxy.endpoints.rewriting.parsing import encode
from proxy.errors import invalid

# The fields of a message or content part that hold a URL, bare or as {"url": ...}.
_URL_FIELDS = frozenset({"url", "image_url", "audio_url", "video_url", "file_url", "image", "image_pil"})
# Those that hold more parts. Tool arguments and schemas are the client's own data, and are not entered.
_NESTING_FIELDS = frozenset({
    "content", "output", "source", "input_audio", "input_video", "reasoning", "reasoning_content",
    "tool_calls", "function",
})  # fmt: skip
_JSON_FIELDS = frozenset({"arguments", "input", "tools"})
# Media that have been through an encoder already.
_EMBEDDED_FIELDS = frozenset({"image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"})
_FIELDS = _URL_FIELDS | _NESTING_FIELDS | _JSON_FIELDS | _EMBEDDED_FIELDS | {"uuid", "data"}

# Strict on purpose: URL parsers disagree about backslashes, user names and white space.
_REMOTE_URL = re.compile(r"https?://(?P<host>[a-z0-9.-]+)(?::[0-9]{1,5})?(?:[/?][^\s\\]*)?", re.IGNORECASE)
_SCHEME = re.compile(r"\s*(?:https?|file)://", re.IGNORECASE)
# How many times longer JSON can get by being written anew.
MOST_GROWTH = 4
# Longer arguments would take long enough to read to stall others' streams.
MAX_READ_ARGUMENTS = 65_536


@dataclass(slots=True)
class Sizes:
    media_items: int = 0
    inline_bytes: int = 0
    json_bytes: int = 0


def screen_media(contents: list[Any], model: Model, scope: CacheScope | None) -> Sizes:
    """Refuses URLs on hosts that the model does not list, and scopes each `uuid` in place."""
    sizes = Sizes()
    pending = [contents]
    while pending:
        for node in pending.pop():
            if isinstance(node, list):
                pending.append(node)
            elif isinstance(node, dict):
                pending.append(_screen_part(node, sizes, model, scope))
    return sizes


def _screen_part(part: dict[str, Any], sizes: Sizes, model: Model, scope: CacheScope | None) -> list[Any]:
    """Returns what is nested in the part."""
    nested = []
    for field in _FIELDS.intersection(part):
        value = part[field]
        if field == "uuid":
            _scope_uuid(part, scope)
        elif field in _JSON_FIELDS:
            sizes.json_bytes += _written_size(value)
        elif field in _EMBEDDED_FIELDS or (field == "data" and part.get("type") == "prompt_embeds"):
            _check_embedded(field, sizes)
        elif field == "source" and isinstance(value, dict) and value.get("type") == "text":
            continue  # A document's text, which may well begin with a link.
        elif not isinstance(value, str):
            if field in _URL_FIELDS and isinstance(value, list):
                value = [{"url": url} for url in value]
            nested.append(value)
        elif field in _URL_FIELDS or (field == "data" and _SCHEME.match(value)):
            _check_url(value, sizes, model)
        elif field == "data" and part.get("type") not in ("text", "redacted_thinking"):
            sizes.media_items += 1
            sizes.inline_bytes += len(value)
    return nested


def _written_size(value: object) -> int:
    """Arguments come as JSON in a string, which an engine reads and writes anew: 1e15 then has 18 digits."""
    if isinstance(value, str):
        with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
            if len(value) <= MAX_READ_ARGUMENTS:
                return len(orjson.dumps(orjson.loads(value)))
        return MOST_GROWTH * len(value)
    return len(encode({"": value}))


def _check_embedded(field: str, sizes: Sizes) -> None:
    if field in ("prompt_embeds", "data"):
        raise invalid("prompt_embeds", 'The gateway cannot size "prompt_embeds". Send text.')
    sizes.media_items += 1


def _scope_uuid(part: dict[str, Any], scope: CacheScope | None) -> None:
    if part["uuid"] is None:
        return
    if not isinstance(part["uuid"], str):
        raise invalid("uuid", 'A media "uuid" must be a string.')
    if scope:
        part["uuid"] = scope.media_id(part["uuid"])


def _check_url(url: str, sizes: Sizes, model: Model) -> None:
    sizes.media_items += 1
    # An empty URL goes with a `uuid`, and refers to media sent earlier.
    if not url or url.startswith("data:"):
        sizes.inline_bytes += len(url)
        return
    match = _REMOTE_URL.fullmatch(url)
    if not match or match["host"].lower() not in map(str.lower, model.media_hosts):
        hosts = f", or link to one of: {', '.join(model.media_hosts)}" if model.media_hosts else ""
        raise invalid("url", f"This media URL is not allowed. Send the media inline as a data: URL{hosts}.")
