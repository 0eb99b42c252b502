"""An alert as each kind of webhook takes it."""

import html
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from llmflow.core.config.schema.dependencies import Alerts

Content = dict[str, Any]

_FORMAT_BY_DOMAIN = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "webhook.office.com": "teams",
    "logic.azure.com": "teams",
    "logic.azure.us": "teams",
    "api.powerplatform.com": "teams",
    "chat.googleapis.com": "text",
    "discord.com": "discord",
    "discordapp.com": "discord",
}
# Mattermost runs on any host, so it is known by its path.
_MATTERMOST_PATH = re.compile(r"/hooks/[a-z0-9]{26}\Z")


def body_for(alerts: Alerts, content: Content) -> Content:
    return _FORMATS[alerts.webhook_format or _format_of(alerts.webhook_url or "")](content)


def _format_of(url: str) -> str:
    parts = urlsplit(url)
    if parts.path.endswith("/slack"):
        return "discord_as_slack"
    if _MATTERMOST_PATH.search(parts.path):
        return "mattermost"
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


def _slack(content: Content) -> Content:
    """Slack reads `<!channel>` and links between angle brackets even with its markup off."""
    return {**content, "text": html.escape(content["text"], quote=False), "mrkdwn": False}


def _as_code(content: Content) -> str:
    """For services whose markup cannot be turned off. No link or mention is read inside a span of code."""
    plain = content["text"].translate(str.maketrans("`<>", "'()"))
    return f"`{plain}`"


_NO_MENTIONS: Content = {"allowed_mentions": {"parse": []}}
_FORMATS: dict[str, Callable[[Content], Content]] = {
    "json": lambda content: content,
    "slack": _slack,
    "mattermost": lambda content: {**content, "text": _as_code(content)},
    "teams": _teams,
    # Google Chat refuses a field that it does not know.
    "text": lambda content: {"text": _as_code(content)},
    "discord": lambda content: {"content": _as_code(content), **_NO_MENTIONS},
    # Discord has a second address for each webhook, which takes what Slack does.
    "discord_as_slack": lambda content: {**content, "text": _as_code(content), **_NO_MENTIONS},
}
