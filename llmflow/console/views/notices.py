"""Setting and removing a notice of maintenance."""

from django import forms
from django.http import HttpResponse

from accounts import rights
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, UtcTimeField
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.pages import PageRequest, page
from proxy import runtime
from proxy.models import MAX_NOTICE_LENGTH, Notice
from proxy.notices import services


class NoticeForm(Form):
    text = forms.CharField(max_length=MAX_NOTICE_LENGTH, help_text="What happens, and what to do meanwhile.")
    model = forms.ChoiceField(label="About", required=False)
    starts_at = UtcTimeField("Starts", required=False, help_text="Leave it empty to start at once.")
    ends_at = UtcTimeField("Ends", help_text="A call that gets a 503 is told to come back then.")


@page
def new_notice(request: PageRequest) -> HttpResponse:
    rights.require(rights.may_set_notices(request.actor), "set notices")
    form, models = bind(request, NoticeForm), runtime.gateway().catalogue.models
    form.choose_from("model", [("", "The whole gateway"), *((name, name) for name in models)])
    if form.is_valid():
        with errors_on(form):
            services.set_notice(request.actor, **form.cleaned_data)
            return done(request, "The notice is set.", url("models"))
    note = "It shows in the console and in 503s until it ends. It takes nothing out of service."
    return ask(request, form, "Notice of maintenance", PageLink("Models", url("models")), "Set notice", note)


@page
def remove_notice(request: PageRequest, number: int) -> HttpResponse:
    rights.require(rights.may_set_notices(request.actor), "remove notices")
    notice = lookups.one_of(Notice.objects.standing(), pk=number)
    if request.method == "POST":
        services.remove_notice(request.actor, notice)
        return done(request, "The notice is removed.", url("models"))
    effects = [f"The console and the API stop saying: {notice.text}"]
    models = PageLink("Models", url("models"))
    return ask(request, Form(), "Remove this notice?", models, "Remove notice", effects=effects)
