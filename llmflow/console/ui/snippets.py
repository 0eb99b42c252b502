"""Calls that work as they are pasted."""

import shlex

from django.http import HttpRequest

from accounts.models import Key
from llmflow.console.ui.chat_models import best_for_chat, is_for_audio, refuses_chat
from llmflow.console.ui.client_settings import CLIENTS, FRONT_ENDS, Target, audio_curl, embeddings_curl
from llmflow.core import config, links
from llmflow.core.http import own_origin
from proxy import runtime


def base_url(request: HttpRequest) -> str:
    """Where the configuration names no address, the one that this browser reached is the best known."""
    if config.current().public_url or config.current().sso_blocks:
        return links.absolute("")
    return own_origin(request)


def for_key(request: HttpRequest, key: Key, secret: str = "YOUR_KEY") -> dict[str, str]:
    every = runtime.gateway().catalogue.models.values()
    model = next(iter(best_for_chat(model for model in every if key.may_use(model.name))), None)
    target = Target(
        address=base_url(request),
        secret=secret,
        model=model.name if model else "MODEL",
        context_length=model.context_length if model else None,
        max_output_tokens=model.max_output_tokens if model else None,
    )
    if key.acts_for_users:
        return {client: settings(target) for client, settings in FRONT_ENDS.items()}
    if model and refuses_chat(model):
        return {"curl": audio_curl(target) if is_for_audio(model) else embeddings_curl(target)}
    return {client: settings(target) for client, settings in CLIENTS.items()}


def for_token(request: HttpRequest, secret: str) -> dict[str, str]:
    whoami = shlex.quote(f"{base_url(request)}/admin/whoami")
    return {"curl": f"curl {whoami} \\\n  -H 'Authorization: Bearer {secret}'"}
