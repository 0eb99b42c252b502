"""Calls that work as they are pasted."""

import json
import shlex

from django.http import HttpRequest

from accounts.identity import origins
from accounts.models import Team
from llmflow.core import config
from llmflow.core.http import own_origin
from proxy import runtime

MESSAGES = [{"role": "user", "content": "Say hello."}]


def base_url(request: HttpRequest) -> str:
    """Where the configuration names no address, the one that this browser reached is the best known."""
    if config.current().public_url or config.current().sso:
        return origins.base_url()
    return own_origin(request)


def for_key(request: HttpRequest, team: Team, secret: str) -> dict[str, str]:
    # The configuration does not say which models chat, but one that only embeds has no price for output.
    models = sorted(
        runtime.gateway().catalogue.models.values(), key=lambda model: not model.cost.output_per_mtok
    )
    usable = (model.name for model in models if model.name in (team.allowed_models or [model.name]))
    model, api = next(usable, "MODEL"), f"{base_url(request)}/v1"
    curl = [
        f"curl {shlex.quote(f'{api}/chat/completions')}",
        f"-H 'Authorization: Bearer {secret}'",
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(json.dumps({'model': model, 'messages': MESSAGES}))}",
    ]
    python = [
        "from openai import OpenAI\n",
        f'client = OpenAI(\n    base_url={json.dumps(api)},\n    api_key="{secret}",\n)',
        "answer = client.chat.completions.create(",
        f"    model={json.dumps(model)},\n    messages={json.dumps(MESSAGES)},\n)",
        "print(answer.choices[0].message.content)",
    ]
    return {"curl": " \\\n  ".join(curl), "Python": "\n".join(python)}


def for_token(request: HttpRequest, secret: str) -> dict[str, str]:
    whoami = shlex.quote(f"{base_url(request)}/admin/whoami")
    return {"curl": f"curl {whoami} \\\n  -H 'Authorization: Bearer {secret}'"}
