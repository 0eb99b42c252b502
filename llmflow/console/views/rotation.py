"""The dialogs that replace a key's secret, now or on a schedule."""

from datetime import timedelta

from django import forms
from django.http import HttpResponse

from accounts import held_roles, rights
from accounts.models import Key, RotationSchedule
from accounts.services import rotation
from llmflow.console.ui import snippets
from llmflow.console.ui.dialogs import ask, bind, done, errors_on, show_secret
from llmflow.console.ui.forms import EditForm, Form
from llmflow.console.ui.links import why_suspended
from llmflow.console.ui.pages import PageRequest, page
from llmflow.core import config

HOUR = timedelta(hours=1)


class RotateForm(Form):
    grace_period = forms.TypedChoiceField(
        label="The old secret stops working",
        coerce=lambda hours: int(hours) * HOUR,
        choices={0: "At once", 1: "In an hour", 24: "In a day", 168: "In a week", 720: "In 30 days"},
        help_text="If it has leaked, choose at once.",
    )
    # Set on a form that has said so.
    end_earlier_grace = forms.BooleanField(required=False, widget=forms.HiddenInput)


class HoursField(forms.IntegerField):
    def __init__(self, label: str, initial: int, help_text: str) -> None:
        most = rotation.MAX_EVERY // HOUR
        super().__init__(
            label=f"{label}, in hours", initial=initial, help_text=help_text, min_value=1, max_value=most
        )


class ScheduleForm(EditForm):
    every = HoursField("Every", 720, "720 hours are 30 days.")
    grace_period = HoursField("Grace period", 24, "How long the old secret goes on working.")
    target = forms.CharField(
        label="Vault field", max_length=512, help_text="Where each new secret is written."
    )


@page
def rotate(request: PageRequest, key: Key) -> HttpResponse:
    has_leaked = "at-once" in request.GET or held_roles.known_to_former_admins(Key.objects.filter(pk=key.pk))
    form = bind(request, RotateForm, grace_period=0 if has_leaked else 24, end_earlier_grace=key.is_in_grace)
    rights.require(rights.may_rotate_key(request.actor, key), "rotate this key")
    if form.is_valid():
        with errors_on(form):
            secret = rotation.rotate_key(request.actor, key, **form.cleaned_data)
            note = why_suspended(key) and f"It is refused until the key is resumed. {why_suspended(key)}"
            examples = snippets.for_key(request, key, secret)
            return show_secret(request, "The new secret is ready", key, secret, note, snippets=examples)
    note = "It gets a new secret, and keeps its limits, budgets and usage."
    effects = []
    if key.is_in_grace:
        until = f"{key.previous_expires_at:%Y-%m-%d at %H:%M} UTC"
        effects = [f"The secret from before the last rotation was to work until {until}. It stops at once."]
    if form.has_error("end_earlier_grace"):
        form = RotateForm(initial={"grace_period": request.POST["grace_period"], "end_earlier_grace": True})
        note = "Someone has rotated this key since you opened the form, so nothing was done."
    return ask(request, form, "Rotate the key", key, "Rotate key", note, effects=effects)


@page
def schedule(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_schedule_rotation(request.actor, key), "schedule this key's rotation")
    form = bind(request, ScheduleForm, **_terms_of(key))
    if form.is_valid():
        with errors_on(form):
            given = form["shown"].initial | form.changes
            periods = {field: given[field] * HOUR for field in ("every", "grace_period")}
            rotation.schedule_rotation(request.actor, key, target=given["target"], **periods)
            return done(request, "The rotation is scheduled.", key)
    note = "The gateway writes each new secret to Vault, where your program reads it."
    return ask(request, form, "Schedule rotation", key, "Save", note)


@page
def unschedule(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_schedule_rotation(request.actor, key), "schedule this key's rotation")
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            rotation.clear_schedule(request.actor, key)
            return done(request, "The schedule is cleared.", key)
    effects = ["The key keeps its present secret, which stays in Vault."]
    return ask(request, form, "Stop rotating this key?", key, "Stop rotating", effects=effects)


def _terms_of(key: Key) -> dict[str, object]:
    if terms := RotationSchedule.objects.filter(key=key).first():
        return {
            "every": terms.every // HOUR,
            "grace_period": terms.grace_period // HOUR,
            "target": terms.target,
        }
    settings = config.current().key_rotation
    return {"target": f"vault:{settings.vault_prefix}/{key.team}/{key}#key"} if settings else {}
