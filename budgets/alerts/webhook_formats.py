"""An alert as each kind of webhook takes it."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from llmflow.core.config.schema.dependencies import Alerts

Content = dict[str, Any]

_FORMAT_BY_DOMAIN = {
    "logic.azure.com": "teams",
    "logic.azure.us": "teams",
    "api.powerplatform.com": "teams",
    "chat.googleapis.com": "text",
    "discord.com": "discord",
    "discordapp.com": "discord",
}


def body_for(alerts: Alerts, content: Content) -> Content:
    return _FORMATS[alerts.webhook_format or _format_of(alerts.webhook_url or "")](content)


def _format_of(url: str) -> str:
    parts = urlsplit(url)
    # Discord has a second address for each webhook, which takes what Slack does.
    if parts.path.endswith("/slack"):
        return "json"
    host = f".{parts.hostname}"
    return next((name for domain, name in _FORMAT_BY_DOMAIN.items() if host.endswith(f".{domain}")), "json")


def _teams(content: Content) -> Content:
    """The fields stay beside the card, for a workflow that does more than post it."""
    # Unlike a TextBlock, a TextRun is not read as Markdown.
    line = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": content["text"]}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [line]}
    attachment = {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": None,
        "content": card,
    }
    return {**content, "type": "message", "attachments": [attachment]}


_FORMATS: dict[str, Callable[[Content], Content]] = {
    "json": lambda content: content,
    "teams": _teams,
    # Google Chat refuses a field that it does not know.
    "text": lambda content: {"text": content["text"]},
    # A team's name may hold "@everyone".
    "discord": lambda content: {"content": content["text"], "allowed_mentions": {"parse": []}},
}
