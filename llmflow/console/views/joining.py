"""The pages for someone who may have no session yet: an invitation's link, and asking for a sign-in link."""

from typing import cast

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from accounts import credentials, mail
from accounts.identity import sessions
from accounts.identity.models import Session
from accounts.identity.refusals import SignInRefused, counting_failures
from accounts.invitations import accepting, guest_links
from accounts.models import Invitation
from accounts.services.base import locked_transaction
from llmflow.console.ui.dialogs import bind
from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import url, url_of
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import public, show
from llmflow.core import config
from llmflow.core.http import GatewayRequest


class GuestLinkForm(Form):
    address = forms.CharField(
        label="Your e-mail address", max_length=254, widget=forms.EmailInput({"autocomplete": "email"})
    )

    def clean_address(self) -> str:
        if not mail.is_address(address := str(self.cleaned_data["address"])):
            raise forms.ValidationError("Give one address, like ada@lab.example.")
        return address


@public
def invitation(request: HttpRequest, secret: str) -> HttpResponse:
    """Only a POST uses the link up, since mail scanners and chat previews open every link they see."""
    who = sessions.current(request)
    try:
        with counting_failures(request, secret):
            found = accepting.find(secret)
        return _accept(request, secret, who) if request.method == "POST" else _offer(request, found, who)
    except SignInRefused as refusal:
        response = HttpResponseRedirect(url("teams"), status=303)
        if sessions.resume(request, response, sessions.session_secret_for(request, secret)):
            return response
        if who and who.actor.user and refusal.status == 404:
            # Signing in with a verified address accepts the invitation, and then leads back to its link.
            messages.info(request, "That invitation has been accepted, or has ended. These are your teams.")
            return response
        header, sign_in = PageHeader("Not accepted"), url("sign-in", next=request.path)
        return show(
            request, "invitation-outcome", header, refusal.status, reason=str(refusal), sign_in=sign_in
        )


@public
def guest_link(request: HttpRequest) -> HttpResponse:
    if not mail.is_set_up():
        raise Http404("This gateway sends no mail. Ask your team's admin for a new link.")
    form, status = bind(request, GuestLinkForm), 400
    if form.is_valid():
        try:
            sessions.check_same_site(request)
            origin = cast(GatewayRequest, request)
            guest_links.requests.take(form.cleaned_data["address"], origin.client_address, origin.request_id)
            return show(request, "guest-link", PageHeader("Check your mail"))
        except SignInRefused as refusal:
            form.add_error("address", str(refusal))
            status = refusal.status
    return show(
        request, "guest-link", PageHeader("Sign in as a guest"), status if form.errors else 200, form=form
    )


def _offer(request: HttpRequest, found: Invitation, who: sessions.SignedIn | None) -> HttpResponse:
    active = config.current()
    return show(
        request,
        "invitation",
        PageHeader(f"Join {found.team}"),
        invitation=found,
        person=who and who.actor.user,
        token=who and who.csrf_token,
        sign_in=url("sign-in", next=request.path),
        showing=credentials.new_secret(""),
        has_provider=bool(active.sso) or active.org_of_address(found.address) in active.sso_blocks,
    )


def _accept(request: HttpRequest, secret: str, who: sessions.SignedIn | None) -> HttpResponse:
    if who:
        sessions.check_csrf(request, who)
    sessions.check_same_site(request)
    with locked_transaction():
        accepted = accepting.accept(
            secret, who.actor.user if who else None, cast(GatewayRequest, request).request_id
        )
        response = HttpResponseRedirect(url_of(accepted.team), status=303)
        # Proving an address may have ended the session that the browser came with.
        who = sessions.current(request)
        is_signed_in = who and who.actor.user == accepted.user
        if accepted.opens_account and not is_signed_in:
            fields = {
                "link_made_by": accepted.seen_by,
                "secret": sessions.session_secret_for(request, secret),
            }
            sessions.begin(request, response, Session.Method.LINK, accepted.user, **fields)
    if not (is_signed_in or accepted.opens_account):
        sign_in = url("sign-in", next=url_of(accepted.team))
        reason = f"You have joined {accepted.team}. Sign in as you usually do to go on."
        return show(request, "invitation-outcome", PageHeader("Accepted"), reason=reason, sign_in=sign_in)
    messages.success(request, f"You have joined {accepted.team}.")
    return response
