from collections.abc import Callable
from typing import Any

from django.urls import URLPattern, include, path

from llmflow.console import lookups
from llmflow.console.live import LiveSocket
from llmflow.console.ui import assets
from llmflow.console.ui.pages import View
from llmflow.console.views import (
    add_people,
    adjustments,
    asking,
    audit,
    batch_files,
    batches,
    budgets,
    claims,
    erasure,
    fairshare,
    front_ends,
    identities,
    invitations,
    joining,
    keys,
    link_requests,
    models,
    new_budgets,
    notices,
    offboarding,
    overview,
    people,
    playground,
    requests,
    restore,
    restrictions,
    roles,
    rotation,
    running,
    servers,
    sign_in,
    statements,
    tokens,
    tree,
    usage,
)

app_name = "console"


def _pages_of(
    kind: str, stem: str, find: Callable[..., Any], summary: View, pages: dict[str, View]
) -> list[URLPattern]:
    """An entity's routes, named as `links.url_of` expects. Each view gets the entity from `find`."""
    return [
        path(stem, summary, {"find": find}, kind),
        *(
            path(f"{stem}/{name}", view, {"find": find}, f"{kind}-{name}")
            for name, view in (pages | {"history": audit.history}).items()
        ),
    ]


_SCOPE_PAGES = {
    "people": roles.people_of,
    "add-people": add_people.add_people,
    "allowlist": restrictions.allowlist,
    "restore": restore.restore,
}
_ORG_PAGES = {**_SCOPE_PAGES, "disable": tree.disable_org}
_TEAM_PAGES = {
    **_SCOPE_PAGES,
    "keys": keys.team_keys,
    "invitations": invitations.of_team,
    "new-project": tree.new_project,
    "models": restrictions.allowed_models,
    "member-limits": restrictions.member_limits,
    "disable": tree.disable_team,
}
_PROJECT_PAGES = {"disable": tree.disable_project, "restore": restore.restore}
_PERSON_PAGES = {
    "rename": people.rename_person,
    "grant": roles.grant_gateway_role,
    "new-token": tokens.new_token,
    "link": tokens.new_sign_in_link,
    "link-identity": identities.link_identity,
    "unlink": identities.unlink_identities,
    "confirm-name": identities.confirm_name,
    "offboard": offboarding.offboard,
    "readmit": offboarding.readmit,
    "download": erasure.download_person,
    "erase": erasure.erase,
    "namesake": people.new_namesake,
    "disable": people.disable_person,
    "restore": restore.restore,
}
_KEY_PAGES = {
    "edit": keys.edit_key,
    "models": restrictions.allowed_models,
    "allowlist": restrictions.allowlist,
    "rotate": rotation.rotate,
    "schedule": rotation.schedule,
    "unschedule": rotation.unschedule,
    "front-end": front_ends.set_up,
    "sign": front_ends.new_signing_secret,
    "unsign": front_ends.remove_signing_secret,
    "suspend": keys.suspend_key,
    "resume": keys.resume_key,
    "revoke": keys.revoke_key,
    "restore": restore.restore,
}
_BUDGET_PAGES = {
    "edit": budgets.edit_budget,
    "increase": budgets.increase_budget,
    "remove": budgets.remove_budget,
}

# Forms for new things are under new/, since "new" is a name that a team or a person may have.
pages = [
    path("", overview.overview, name="overview"),
    path("static/<path:name>", assets.asset, name="asset"),
    path("sign-in", sign_in.sign_in, name="sign-in"),
    path("sign-out", sign_in.sign_out, name="sign-out"),
    path("link/<secret>", sign_in.sign_in_by_link, name="link"),
    path("invitation/<secret>", joining.invitation, name="invitation"),
    path("guest-link", joining.guest_link, name="guest-link"),
    path("fair-share", fairshare.fair_share, name="fair-share"),
    path("fair-share.csv", fairshare.shares_download, name="shares-download"),
    path("running", running.running, name="running"),
    path("running/<name>/cancel", running.cancel, name="running-cancel"),
    path("servers", servers.servers, name="servers"),
    path("servers/<path:name>/drain", servers.drain, name="server-drain"),
    path("servers/<path:name>/undrain", servers.undrain, name="server-undrain"),
    path("models", models.models, name="models"),
    path("new/notice", notices.new_notice, name="new-notice"),
    path("notices/<int:number>/remove", notices.remove_notice, name="notice-remove"),
    path("playground", playground.playground, name="playground"),
    path("playground/<name>", playground.chat, name="chat"),
    path("batches", batches.batches, name="batches"),
    path("new/batch", batch_files.new_batch, name="new-batch"),
    path("batches/<name>", batches.batch_detail, {"find": lookups.batch}, "batch"),
    path("batches/<name>/cancel", batches.cancel_batch, {"find": lookups.batch}, "batch-cancel"),
    path(
        "batches/<name>/delete-files", batch_files.delete_files, {"find": lookups.batch}, "batch-files-remove"
    ),
    # `transfers.handles` has to match these two.
    path("new/batch-file", batch_files.upload, name="batch-upload"),
    path("batches/<name>/<slug:part>.jsonl", batch_files.download, name="batch-file"),
    path("usage", usage.usage, name="usage"),
    path("usage.csv", usage.usage_download, name="usage-download"),
    path("statements", statements.statements, name="statements"),
    path("statements.csv", statements.statements_download, name="statements-download"),
    path("statements/<name>/<month>.csv", statements.statement_csv, name="statement-csv"),
    path("statements/<name>/<month>", statements.statement, name="statement"),
    path("adjustments", adjustments.adjustments, name="adjustments"),
    path("adjustments/<name>", adjustments.adjustment, name="adjustment"),
    path("new/adjustment", adjustments.new_adjustment, name="new-adjustment"),
    path("new/repricing", adjustments.reprice, name="reprice"),
    path("requests", requests.requests, name="requests"),
    path("requests.csv", requests.requests_download, name="requests-download"),
    path("requests/<name>", requests.request_detail, name="request"),
    path("audit", audit.audit_log, name="audit"),
    path("orgs", tree.orgs, name="orgs"),
    path("new/org", tree.new_org, name="new-org"),
    *_pages_of("org", "orgs/<name>", lookups.org, tree.org_detail, _ORG_PAGES),
    path("teams", tree.teams, name="teams"),
    path("new/team", tree.new_team, name="new-team"),
    *_pages_of("team", "teams/<name>", lookups.team, tree.team_detail, _TEAM_PAGES),
    *_pages_of(
        "project", "teams/<team>/projects/<name>", lookups.project, tree.project_detail, _PROJECT_PAGES
    ),
    path("people", people.everyone, name="people"),
    path("new/person", people.new_person, name="new-person"),
    *_pages_of("person", "people/<name>", lookups.person, people.person_detail, _PERSON_PAGES),
    path("sign-ins", claims.sign_ins, name="sign-ins"),
    path("sign-ins/<name>", claims.sign_in_detail, name="claims"),
    path("link-requests", link_requests.waiting, name="link-requests"),
    path("link-requests/<name>", link_requests.decide, name="link-request"),
    path("invitations/<name>/renew", invitations.renew, name="invitation-renew"),
    path("invitations/<name>/withdraw", invitations.withdraw, name="invitation-remove"),
    path("roles/<int:number>/change", roles.change_role, name="role-change"),
    path("roles/<int:number>/remove", roles.remove_role, name="role-remove"),
    path("tokens/<name>/revoke", tokens.revoke_token, name="token-revoke"),
    path("keys", keys.all_keys, name="keys"),
    path("new/key", keys.new_key, name="new-key"),
    *_pages_of("key", "keys/<name>", lookups.key, keys.key_detail, _KEY_PAGES),
    path("budgets", budgets.budgets, name="budgets"),
    path("new/budget", new_budgets.new_budget, name="new-budget"),
    path("new/grant", new_budgets.new_grant, name="new-grant"),
    path("ask", asking.own, name="ask"),
    path("alerts", asking.alerts, name="alerts"),
    path("budget-requests", asking.budget_requests, name="budget-requests"),
    path("budget-requests/<name>", asking.budget_request, name="budget-request"),
    path("budgets/<int:number>/ask", asking.ask_for_more, name="budget-ask"),
    *_pages_of("budget", "budgets/<int:number>", lookups.budget, budgets.budget_detail, _BUDGET_PAGES),
    path("<path:path>", sign_in.not_found, name="not-found"),
]

urlpatterns = [
    path("", sign_in.home, name="root"),
    path("console", sign_in.home, name="home"),
    path("console/", include(pages)),
]

# For each live page, the template of the part that changes, and what gives that its context.
_LIVE_PAGES = {
    "fair-share": ("pools", lambda actor, query: {"pools": fairshare.pools_for_display(actor)}),
    "running": ("running", running.activity_for_display),
    "servers": ("servers", servers.servers_for_display),
}
socket_patterns = [
    path(f"console/{name}/live", LiveSocket.as_asgi(template=template, context_for=context_for))
    for name, (template, context_for) in _LIVE_PAGES.items()
]
