"""Calls that work as they are pasted."""

import shlex

from django.http import HttpRequest

from accounts.models import Team
from llmflow.console.ui.client_settings import CLIENTS, Target
from llmflow.core import config, links
from llmflow.core.http import own_origin
from proxy import runtime


def base_url(request: HttpRequest) -> str:
    """Where the configuration names no address, the one that this browser reached is the best known."""
    if config.current().public_url or config.current().sso_blocks:
        return links.absolute("")
    return own_origin(request)


def for_key(request: HttpRequest, team: Team, secret: str = "YOUR_KEY") -> dict[str, str]:
    # The configuration does not say which models chat, but one that only embeds has no price for output.
    models = sorted(
        runtime.gateway().catalogue.models.values(), key=lambda model: not model.cost.output_per_mtok
    )
    model = next((model for model in models if model.name in (team.allowed_models or [model.name])), None)
    target = Target(
        address=base_url(request),
        secret=secret,
        model=model.name if model else "MODEL",
        context_length=model.context_length if model else None,
        max_output_tokens=model.max_output_tokens if model else None,
    )
    return {client: settings(target) for client, settings in CLIENTS.items()}


def for_token(request: HttpRequest, secret: str) -> dict[str, str]:
    whoami = shlex.quote(f"{base_url(request)}/admin/whoami")
    return {"curl": f"curl {whoami} \\\n  -H 'Authorization: Bearer {secret}'"}
