"""Signing in and out."""

from email.utils import parseaddr

from django import forms
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import url_has_allowed_host_and_scheme

from accounts import credentials, provider_blocks
from accounts.identity import sessions
from accounts.identity.refusals import SignInRefused
from accounts.models import Names, Organisation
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


class AddressForm(Form):
    address = forms.CharField(
        label="Your e-mail address at your institution",
        max_length=320,
        widget=forms.TextInput({"autocomplete": "email", "inputmode": "email", "autocapitalize": "none"}),
    )

    def clean_address(self) -> str:
        if "@" not in (address := parseaddr(self.cleaned_data["address"])[1]):
            raise forms.ValidationError("Give the whole address, with its @.")
        return address


@public
def home(request: HttpRequest) -> HttpResponse:
    return HttpResponseRedirect(url("overview"))


@public
def sign_in(request: HttpRequest) -> HttpResponse:
    then, providers = _destination(request), _providers()
    is_address = "address" in request.POST
    form = SignInForm(request.POST if request.method == "POST" and not is_address else None)
    finder = AddressForm(request.POST if is_address else None)
    if finder.is_valid():
        address = finder.cleaned_data["address"]
        org = provider_blocks.owner_of_address(address)
        if org in providers or None in providers:
            return _on_to_provider(request, org if org in providers else None, then)
        domain = address.rpartition("@")[2]
        finder.add_error(
            "address", f"No institution here signs in addresses at {domain}. Choose yours below."
        )
    status = 400 if form.errors or finder.errors else 200
    if form.is_valid():
        response = HttpResponseRedirect(then, status=303)
        try:
            sessions.sign_in(request, response, form.cleaned_data["secret"])
            return response
        except SignInRefused as refusal:
            form.add_error("secret", str(refusal))
            status = refusal.status
    has_domains = any(org.domains and org.sso for org in config.current().orgs.values())
    return show(
        request,
        "sign-in",
        PageHeader("Sign in"),
        status,
        form=form,
        finder=finder if is_address or (has_domains and len(providers) > 1) else None,
        providers=[(org, provider_blocks.sign_in_path(org, then)) for org in providers],
    )


def _providers() -> list[Organisation | None]:
    """The organisations that have single sign-on and, last, None for the gateway's own provider."""
    blocks = config.current().sso_blocks
    own: list[Organisation | None] = [None] if "" in blocks else []
    if not any(blocks):
        return own
    names = Names.load().every("org", *blocks)
    return [*Organisation.objects.filter(name__in=names, disabled_at=None).order_by("name"), *own]


def _on_to_provider(request: HttpRequest, org: Organisation | None, then: str) -> HttpResponse:
    """A page, since the Content-Security-Policy would block a form's redirect to the identity provider."""
    path = provider_blocks.sign_in_path(org, then)
    response = show(request, "to-provider", PageHeader("Sign in"), org=org, path=path)
    response["Refresh"] = f"0; url={path}"
    return response


@public
def sign_in_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Only a POST uses the link up, since mail scanners and chat previews open every link they see."""
    if request.method != "POST":
        return show(request, "link", PageHeader("Sign in"), showing=credentials.new_secret(""))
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
