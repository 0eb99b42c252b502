"""Signing in and out."""

from urllib.parse import urlencode

from django import forms
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import url_has_allowed_host_and_scheme

from accounts.identity import sessions
from accounts.identity.refusals import SignInRefused
from llmflow.console.ui.dialogs import bind
from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, public, show
from llmflow.core import config


class SignInForm(Form):
    secret = forms.CharField(
        label="Admin token or master key",
        max_length=4096,
        widget=forms.PasswordInput({"autocomplete": "current-password"}),
    )


@public
def home(request: HttpRequest) -> HttpResponse:
    return HttpResponseRedirect(url("overview"))


@public
def sign_in(request: HttpRequest) -> HttpResponse:
    form, then = bind(request, SignInForm), _destination(request)
    status = 400 if form.errors else 200
    if form.is_valid():
        response = HttpResponseRedirect(then, status=303)
        try:
            sessions.sign_in(request, response, form.cleaned_data["secret"])
            return response
        except SignInRefused as refusal:
            form.add_error("secret", str(refusal))
            status = refusal.status
    sso_url = config.current().sso and f"/admin/login?{urlencode({'next': then})}"
    return show(request, "sign-in", PageHeader("Sign in"), status, form=form, sso_url=sso_url)


@public
def sign_in_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Only a POST uses the link up, since mail scanners and chat previews open every link they see."""
    if request.method != "POST":
        return show(request, "link", PageHeader("Sign in"))
    response = HttpResponseRedirect(url("overview"), status=303)
    try:
        sessions.redeem_link(request, response, secret)
    except SignInRefused as refusal:
        return show(
            request, "refusal-outside", PageHeader("Not signed in"), refusal.status, reason=str(refusal)
        )
    return response


@page
def sign_out(request: PageRequest) -> HttpResponse:
    if request.method != "POST":
        return HttpResponseRedirect(url("overview"))
    # A page, since the Content-Security-Policy would block a form's redirect to the identity provider.
    response = HttpResponse()
    provider_url = sessions.sign_out(request, response)
    response.content = show(
        request, "signed-out", PageHeader("Signed out"), provider_url=provider_url
    ).content
    return response


@page
def not_found(request: PageRequest, path: str) -> HttpResponse:
    raise Http404


def _destination(request: HttpRequest) -> str:
    wanted = request.GET.get("next", "")
    is_ours = wanted.startswith(url("overview")) and url_has_allowed_host_and_scheme(wanted, None)
    return wanted if is_ours else url("overview")
