"""Sign-ins and SCIM pushes that brought a person's name without proof, for an admin to decide."""

from django import forms
from django.http import HttpResponse

from accounts import rights
from accounts.identity import link_requests, reused_names
from accounts.identity.models import LinkRequest
from llmflow.console import lookups
from llmflow.console.ui.dialogs import bind, done, errors_on
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, paged, show


class RequestSearch(SearchForm):
    hint = "Name or code"


class DecisionForm(Form):
    decision = forms.ChoiceField(choices={"confirm": "Same person", "reject": "Someone else"})


@page
def waiting(request: PageRequest) -> HttpResponse:
    rights.require(request.actor.sees_everything, "see link requests")
    form = RequestSearch(request.GET)
    listing = paged(
        request,
        form.narrow(link_requests.waiting_for(request.actor), "user__name", "user__folded_name", "id"),
    )
    note = "Sign-ins and SCIM pushes that brought someone's name, and no proof of being them"
    header = PageHeader("Link requests", note, breadcrumbs=[PageLink("People", url("people"))])
    may_decide = rights.may_manage_users(request.actor)
    return show(request, "link-requests", header, form=form, listing=listing, may_decide=may_decide)


@page
def decide(request: PageRequest, name: str) -> HttpResponse:
    actor, form = request.actor, bind(request, DecisionForm)
    rights.require(rights.may_manage_users(actor), "link users")
    asked = lookups.one_of(link_requests.waiting_for(actor), pk=name)
    if form.is_valid():
        is_same = form.cleaned_data["decision"] == "confirm"
        with errors_on(form):
            (link_requests.confirm if is_same else link_requests.reject)(actor, asked)
            return done(request, _outcome(asked, is_same), url("link-requests"))
    trail = [PageLink("People", url("people")), PageLink("Link requests", url("link-requests"))]
    return show(
        request,
        "link-request",
        PageHeader(f"Is this {asked.user}?", f"Request {asked.pk}", breadcrumbs=trail),
        400 if form.errors else 200,
        form=form,
        asked=asked,
        person=asked.user,
        roles=asked.user.bindings.select_related("org", "team").order_by("pk"),
        new_name=reused_names.spare_name(asked.user),
    )


def _outcome(asked: LinkRequest, is_same: bool) -> str:
    if not asked.is_from_scim:
        return f"{asked.user} is linked, and can sign in now." if is_same else "The request is dismissed."
    if is_same:
        return f"The provider's next push of {asked.name} will be taken for this person."
    return f"The person here is now {asked.user}. The provider's next push will create {asked.name}."
