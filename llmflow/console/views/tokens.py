"""What a person signs in with: admin tokens and one-time links."""

from django import forms
from django.http import HttpResponse

from accounts import rights
from accounts.identity import session_store
from accounts.models import AdminToken, User
from accounts.services import tokens
from llmflow.console import lookups
from llmflow.console.ui import snippets
from llmflow.console.ui.dialogs import ask, bind, confirm, done, errors_on, show_secret
from llmflow.console.ui.forms import Form, UtcTimeField
from llmflow.console.ui.links import url
from llmflow.console.ui.pages import PageRequest, page


class TokenForm(Form):
    name = forms.CharField(max_length=128, required=False, help_text="What it is for.")
    expires_at = UtcTimeField("Expires", required=False)


@page
def new_token(request: PageRequest, user: User) -> HttpResponse:
    form = bind(request, TokenForm)
    rights.require(rights.may_manage_tokens(request.actor, user), "create tokens for someone else")
    if form.is_valid():
        with errors_on(form):
            _, secret = tokens.create_token(request.actor, user, **form.cleaned_data)
            examples = snippets.for_token(request, secret)
            return show_secret(request, "The admin token is ready", user, secret, snippets=examples)
    note = f"It signs in to the console and calls the admin API with the roles of {user}. It calls no model."
    return ask(request, form, "New admin token", user, "Create token", note)


@page
def new_sign_in_link(request: PageRequest, user: User) -> HttpResponse:
    form = bind(request, Form)
    rights.require(rights.may_manage_users(request.actor), "create login links")
    minutes = session_store.LOGIN_LINK_LIFETIME.seconds // 60
    note = f"Whoever opens it is signed in as {user}. It works once, within {minutes} minutes."
    if form.is_valid():
        with errors_on(form):
            link = snippets.base_url(request) + url(
                "link", session_store.create_login_link(request.actor, user)
            )
            return show_secret(request, "The link is ready", user, link, note)
    return ask(request, form, "Sign-in link", user, "Create link", note)


@page
def revoke_token(request: PageRequest, name: str) -> HttpResponse:
    token = lookups.one_of(AdminToken.objects.visible_to(request.actor), pk=name)
    rights.require(rights.may_manage_tokens(request.actor, token.user), "revoke someone else's tokens")
    if request.method == "POST":
        tokens.revoke_token(request.actor, token)
        return done(request, "The token is revoked.", token.user)
    effects = ["Whatever uses it is refused at once.", "This cannot be undone."]
    return confirm(request, f"Revoke {token.name or token}?", token.user, "Revoke token", effects)
