"""A team's open invitations, and the dialogs that send one again or withdraw it."""

from django import forms
from django.http import HttpResponse

from accounts import mail, rights
from accounts.actor import Actor
from accounts.invitations import sending
from accounts.models import Invitation, Team
from llmflow.console import lookups
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.links import PageLink, url_of
from llmflow.console.ui.page_headers import PageHeader, breadcrumbs_to
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.console.views.add_people import show_links

_STATES = {
    "mailed": ("Mailed", "good"),
    "handed_over": ("Link handed over", "good"),
    "mailing": ("Waiting for the relay", "info"),
    "mail_failed": ("Not delivered", "bad"),
    "expired": ("Expired", "warn"),
    "sender_left": ("Its sender is no longer an admin", "warn"),
}


class AddressSearch(SearchForm):
    hint = "Address"


class RenewForm(Form):
    by_hand = forms.BooleanField(label="Show me the link, and send no mail", required=False)


@page
def of_team(request: PageRequest, team: Team) -> HttpResponse:
    actor, form = request.actor, AddressSearch(request.GET)
    lookups.one_of(Team.objects.readable_by(actor), pk=team.pk)
    waiting = team.invitations.select_related("team__org", "invited_by").order_by("address")
    listing = paged(request, form.narrow(waiting, "address"))
    states = sending.states_of(list(listing))
    rows = [
        (each, *_STATES[states[each.pk][0]], states[each.pk][1], rights.may_grant(actor, each.role, team))
        for each in listing
    ]
    may_add = not team.disabled and bool(rights.grantable_roles(actor, team))
    actions = [PageLink("Add people", url_of(team, "add-people"), "primary")] * may_add
    note = "Each becomes a membership when someone proves the address, or opens its link."
    header = PageHeader("Invitations", note, breadcrumbs=breadcrumbs_to(team), actions=actions)
    return show(request, "invitations", header, form=form, listing=listing, rows=rows)


@page
def renew(request: PageRequest, name: str) -> HttpResponse:
    invitation, form = _changeable(request.actor, name), bind(request, RenewForm)
    team, address = invitation.team, invitation.address
    if not mail.is_set_up():
        del form.fields["by_hand"]
    if form.is_valid():
        with errors_on(form):
            if path := sending.renew(request.actor, invitation, by_mail=not form.cleaned_data.get("by_hand")):
                return show_links(request, team, {address: path})
            return done(request, f"A new link is on its way to {address}.", url_of(team, "invitations"))
    title, note = f"New link for {address}", "The earlier link stops working."
    return ask(request, form, title, _list_of(team), "Make a new link", note)


@page
def withdraw(request: PageRequest, name: str) -> HttpResponse:
    invitation, form = _changeable(request.actor, name), bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            sending.withdraw(request.actor, invitation)
            return done(request, "The invitation is withdrawn.", url_of(invitation.team, "invitations"))
    effects = [f"{invitation.address} can no longer join {invitation.team}, by its link or by signing in."]
    return ask(
        request, form, "Withdraw this invitation?", _list_of(invitation.team), "Withdraw", effects=effects
    )


def _changeable(actor: Actor, name: str) -> Invitation:
    invitation = lookups.one_of(Invitation.objects.visible_to(actor).select_related("team__org"), pk=name)
    rights.require(rights.may_grant(actor, invitation.role, invitation.team), "change this invitation")
    return invitation


def _list_of(team: Team) -> PageLink:
    return PageLink(f"Invitations to {team}", url_of(team, "invitations"))
