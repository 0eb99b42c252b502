"""Calls that work as they are pasted."""

import shlex

from django.http import HttpRequest

from accounts.models import Key
from llmflow.console.ui import client_settings
from llmflow.console.ui.client_settings import CLIENTS, FRONT_ENDS, Target
from llmflow.console.ui.model_offers import offered_for
from llmflow.core import config, links
from llmflow.core.http import own_origin
from proxy import runtime

# For each kind but chat, the title of its snippet and what writes it.
_OTHER_KINDS = {
    "embedding": ("Embeddings", client_settings.embeddings_curl),
    "rerank": ("Rerank", client_settings.rerank_curl),
    "transcription": ("Transcription", client_settings.audio_curl),
}


def base_url(request: HttpRequest) -> str:
    """Where the configuration names no address, the one that this browser reached is the best known."""
    if config.current().public_url or config.current().sso_blocks:
        return links.absolute("")
    return own_origin(request)


def for_key(request: HttpRequest, key: Key, secret: str = "YOUR_KEY") -> dict[str, str]:
    address, catalogue = base_url(request), runtime.gateway().catalogue

    def target_for(kind: str) -> Target | None:
        model = next((model for model in offered_for(kind, catalogue) if key.may_use(model.name)), None)
        if model is None:
            return None
        return Target(
            address=address,
            secret=secret,
            model=model.name,
            context_length=model.context_length,
            max_output_tokens=model.max_output_tokens,
        )

    chat = target_for("chat")
    any_chat = chat or Target(address=address, secret=secret, model="MODEL")
    if key.acts_for_users:
        return {client: settings(any_chat) for client, settings in FRONT_ENDS.items()}
    others = {
        title: write(target) for kind, (title, write) in _OTHER_KINDS.items() if (target := target_for(kind))
    }
    if others and not chat:
        return others
    return {client: settings(any_chat) for client, settings in CLIENTS.items()} | others


def for_token(request: HttpRequest, secret: str) -> dict[str, str]:
    whoami = shlex.quote(f"{base_url(request)}/admin/whoami")
    return {"curl": f"curl {whoami} \\\n  -H 'Authorization: Bearer {secret}'"}
