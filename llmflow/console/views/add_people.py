"""Adding a pasted or uploaded list of people: the form, its preview, and the links that were not mailed."""

import base64
from collections import Counter
from typing import Any

from django import forms
from django.http import HttpResponse

from accounts import mail, rights
from accounts.invitations import lists, plans, sending
from accounts.invitations.plans import Outcome, Step, Terms
from accounts.models import Organisation, Team
from accounts.roles import Role
from budgets.reports.formats import as_csv
from budgets.reports.spend import Report
from llmflow.console.ui import snippets
from llmflow.console.ui.dialogs import bind, counted, done, errors_on
from llmflow.console.ui.links import url_of
from llmflow.console.ui.page_headers import PageHeader, breadcrumbs_to
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.role_forms import RoleForm

_STYLES = {Outcome.LEFT_OUT: "warn", Outcome.PRESENT: "", Outcome.WAITING: "", Outcome.CREATE: "info"}
# What is said of each outcome before the change, and after it.
_WORDS = {
    Outcome.INVITE: ("to invite", "invited"),
    Outcome.RENEW: ("to get a new link", "given a new link"),
    Outcome.ADD: ("to add", "added"),
    Outcome.CREATE: ("to add with a new account", "added with a new account"),
    Outcome.MOVE_END: ("to get the new end date", "given the new end date"),
    Outcome.PRESENT: ("already there", "already there"),
    Outcome.WAITING: ("already invited", "already invited"),
    Outcome.LEFT_OUT: ("left out", "left out"),
}


class AddPeopleForm(RoleForm):
    names = forms.CharField(
        label="People",
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 8}),
        help_text="Addresses or logins: a spreadsheet's columns, a mail's To line, or any list.",
    )
    file = forms.FileField(
        label="Or a CSV file", required=False, widget=forms.FileInput({"accept": ".csv,.tsv,.txt"})
    )
    renew = forms.BooleanField(label="Give a new link to those who have had one", required=False)
    create = forms.BooleanField(label="Create an account for each name that nobody has", required=False)
    plan = forms.CharField(required=False, widget=forms.HiddenInput)

    field_order = ["names", "file"]

    def clean(self) -> None:
        text, field = self.cleaned_data.get("names", ""), "names"
        if self.errors.keys() & {"names", "file"}:
            return
        if file := self.cleaned_data.get("file"):
            if text.strip():
                raise forms.ValidationError({"file": "Give a list or a file, and not both."})
            # A letter that is not UTF-8 matters only inside an address, where the preview points it out.
            text, field = file.read(4 * lists.MAX_CHARACTERS + 4).decode(errors="replace"), "file"
        try:
            self.entries = lists.read_list(text)
        except forms.ValidationError as error:
            raise forms.ValidationError({field: error}) from None
        # From here on the text stands for the file, which a browser would not send again.
        self.data = {name: self.data.get(name) for name in self.fields} | {"names": text}

    def terms(self, scope: Organisation | Team) -> Terms:
        given = self.cleaned_data
        return Terms(
            scope, given["role"], given.get("ends_at"), bool(given.get("renew")), bool(given.get("create"))
        )


@page
def add_people(request: PageRequest, scope: Organisation | Team) -> HttpResponse:
    actor, form = request.actor, bind(request, AddPeopleForm)
    rights.require(bool(rights.grantable_roles(actor, scope)), f"add people to {scope}")
    form.offer(actor, scope)
    form.files = request.FILES
    if not isinstance(scope, Team):
        del form.fields["renew"]
    if not rights.may_create_users(actor):
        del form.fields["create"]
    if form.is_valid() and "change" not in request.POST:
        with errors_on(form):
            terms, notice = form.terms(scope), ""
            if previewed := form.cleaned_data["plan"]:
                try:
                    return _finish(request, sending.bring_in(actor, form.entries, terms, previewed), scope)
                except sending.PlanChanged as changed:
                    notice = changed.messages[0]
            return _preview(request, form, plans.plan(actor, form.entries, terms), terms, notice)
    header = PageHeader(f"Add people to {scope}", "You will see a preview first.", "", breadcrumbs_to(scope))
    return show(request, "add-people", header, 400 if form.errors else 200, form=form, back=url_of(scope))


def show_links(request: PageRequest, team: Team, paths: dict[str, str], summary: str = "") -> HttpResponse:
    """It answers the POST itself, and holds the file too, so that the links are never stored."""
    links = [(address, snippets.base_url(request) + path) for address, path in paths.items()]
    # With a byte-order mark, without which Excel misreads UTF-8.
    file = base64.b64encode("".join(as_csv(Report(["email", "link"], links))).encode("utf-8-sig")).decode()
    header = PageHeader("Invitation links", summary, breadcrumbs=breadcrumbs_to(team))
    return show(request, "invitation-links", header, team=team, links=links, file=file)


def _preview(
    request: PageRequest, form: AddPeopleForm, steps: list[Step], terms: Terms, notice: str
) -> HttpResponse:
    by_attention = sorted(steps, key=lambda step: step.outcome != Outcome.LEFT_OUT)
    context: dict[str, Any] = {
        "kept": [field.as_hidden() for field in form if field.name not in ("file", "plan")],
        "plan": plans.digest_of(steps, terms),
        "terms": terms,
        "role": Role(terms.role).label.lower(),
        "steps": [(step, _STYLES.get(step.outcome, "good")) for step in by_attention],
        "changes": sum(step.outcome not in plans.UNCHANGED for step in steps),
        "invites": any(step.outcome in (Outcome.INVITE, Outcome.RENEW) for step in steps),
        "has_relay": mail.is_set_up(),
        "notice": notice,
    }
    summary = _summary(steps, is_done=False)
    header = PageHeader(f"Add these people to {terms.scope}?", summary, "", breadcrumbs_to(terms.scope))
    return show(request, "add-people-preview", header, 409 if notice else 200, **context)


def _finish(request: PageRequest, result: sending.Result, scope: Organisation | Team) -> HttpResponse:
    summary = _summary(result.steps, is_done=True)
    if result.links and isinstance(scope, Team):
        return show_links(request, scope, result.links, summary)
    return done(request, summary, url_of(scope, "people"))


def _summary(steps: list[Step], is_done: bool) -> str:
    counts, parts = Counter(step.outcome for step in steps), []
    for outcome, words in _WORDS.items():
        nouns = ("entry", "entries") if outcome == Outcome.LEFT_OUT else ("person", "people")
        parts += [f"{counted(counts[outcome], *nouns)} {words[is_done]}"] * bool(counts[outcome])
    return ", ".join(parts) + "."
