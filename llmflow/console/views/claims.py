"""What each person's last sign-in or access token brought, and which roles that gave."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts import provider_blocks, rights
from accounts.identity import claims_seen
from accounts.roles import Role
from llmflow.console import lookups
from llmflow.console.ui.forms import SearchForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, paged, show


class SignInSearch(SearchForm):
    hint = "Name, subject or organisation"
    outcome = forms.ChoiceField(choices={"": "Any", "refused": "Refused"}, required=False)

    def condition(self) -> Q:
        return ~Q(refusal="") if self.cleaned_data["outcome"] else Q()


@page
def sign_ins(request: PageRequest) -> HttpResponse:
    rights.require(claims_seen.may_see_any(request.actor), "see sign-ins")
    form = SignInSearch(request.GET)
    found = form.narrow(claims_seen.visible_to(request.actor), "name", "user__name", "subject", "org__name")
    note = f"Each person's last sign-in and access token of the past {claims_seen.LIFETIME.days} days"
    header = PageHeader("Sign-ins", note, breadcrumbs=[PageLink("People", url("people"))])
    return show(request, "sign-ins", header, form=form, listing=paged(request, found))


@page
def sign_in_detail(request: PageRequest, name: str) -> HttpResponse:
    rights.require(claims_seen.may_see_any(request.actor), "see sign-ins")
    seen = lookups.one_of(claims_seen.visible_to(request.actor), pk=name)
    emails = seen.claims.get("email") or []
    trail = [PageLink("People", url("people")), PageLink("Sign-ins", url("sign-ins"))]
    return show(
        request,
        "claims",
        PageHeader(f"{seen.get_source_display()} of {seen.user or seen.name}", breadcrumbs=trail),
        seen=seen,
        has_foreign_address=seen.org
        and not all(provider_blocks.owns_address(seen.org, each) for each in emails),
        roles=[(Role(block["role"]).label, block) for block in seen.roles],
        read=sorted((name, values) for name, values in seen.claims.items() if values is not None),
        unread=sorted(name for name, values in seen.claims.items() if values is None),
    )
