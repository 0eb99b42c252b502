"""The playground's page, and the route that its script sends each message to."""

from django import forms
from django.db.models import F
from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.http import require_POST

from accounts import rights
from accounts.callers import caller_of
from llmflow.console.playground import chat_as
from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import name_of
from llmflow.console.ui.model_offers import offered_for
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.core.config.schema import Model
from llmflow.core.http import error_response
from proxy import runtime

OFFERED_KEYS = 100
EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}


class PlaygroundForm(Form):
    model = forms.ChoiceField()
    key = forms.ChoiceField(label="Charge to")
    max_tokens = forms.IntegerField(label="Longest answer, in tokens", min_value=1, initial=512)


@page
def playground(request: PageRequest) -> HttpResponse:
    actor = request.actor
    own_first = F("owner").asc(nulls_last=True)
    keys = rights.chargeable_keys(actor).order_by(own_first, "-created_at")[:OFFERED_KEYS]
    models = offered_for("chat", runtime.gateway().catalogue)
    models_of_keys = {key.id: [model.name for model in models if key.may_use(model.name)] for key in keys}
    usable = set().union(*models_of_keys.values())
    form = PlaygroundForm(initial={"model": request.GET.get("model")})
    form.choose_from("key", [(key.id, f"{name_of(key)} ({key.team})") for key in keys])
    form.choose_from("model", [(model.name, _label(model)) for model in models if model.name in usable])
    header = PageHeader(
        "Playground", "Real calls: they queue, count against limits and are charged like any other"
    )
    return show(
        request,
        "playground",
        header,
        form=form,
        has_keys=bool(usable),
        models_of_keys=models_of_keys,
        may_create_key=rights.teams_for_new_keys(actor).exists(),
    )


def _label(model: Model) -> str:
    return f"{model.name} (retires on {model.retires_at:%Y-%m-%d})" if model.retires_at else model.name


@page
@require_POST
def chat(request: PageRequest, name: str) -> HttpResponseBase:
    """Takes the body of a chat completion, and streams the inference path's answer."""
    key = rights.chargeable_keys(request.actor).filter(pk=name).first()
    if not (caller := key and caller_of(key)):
        return error_response(404, "You have no live key with this ID.", code="not_found")
    return StreamingHttpResponse(chat_as(caller, request.body, request.client_address), headers=EVENT_STREAM)
