"""The warnings on the overview: servers that are down, failures, keys at risk."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from asgiref.sync import async_to_sync
from django.db.models import Count, Q
from django.http import HttpRequest
from django.utils import timezone

from accounts import held_roles, provider_blocks
from accounts.actor import Actor
from accounts.identity import link_requests, reach, sessions
from accounts.models import Key
from accounts.services.provider_groups import NOTICE
from budgets.reports.ranges import Days, today
from budgets.reports.sources import Selection
from budgets.reports.sums import total_usage
from llmflow.console.lookups import usable_models
from llmflow.console.ui.dialogs import counted
from llmflow.console.ui.links import url
from llmflow.console.ui.outages import outages
from llmflow.core import config
from proxy import runtime

EXPIRING_WITHIN = timedelta(days=7)
RETIRING_WITHIN = timedelta(days=30)
FAILING_FRACTION = 0.02


class OverviewWarning(NamedTuple):
    # "bad", "warn" or "good", which is also its CSS class.
    tone: str
    title: str
    detail: str
    url: str


def warnings_for(
    actor: Actor, about_budgets: Sequence[OverviewWarning], usage: Selection
) -> list[OverviewWarning]:
    """The worst first."""
    found = [*_gateway(), *_servers(actor), *about_budgets, *_failures(usage), *_keys(actor)]
    found += [*_retirements(actor), *_link_requests(actor)]
    return sorted(found, key=lambda warning: warning.tone != "bad")


def offer_to_link(request: HttpRequest) -> list[OverviewWarning]:
    """For someone who came by a one-time link, which is their proof only while its session lasts."""
    if not (config.current().sso_blocks and (user := sessions.link_holder(request))):
        return []
    org = user.home_org or provider_blocks.owner_of_address(user.name)
    if not (provider_blocks.blocks_of(org).sso and reach.may_find(org, user)):
        org = None
    if not (sso := provider_blocks.blocks_of(org).sso) or user.identities.filter(issuer=sso.issuer):
        return []
    detail = f"If it knows you as {user}, sign in there now, and you will need no link next time."
    sign_in = provider_blocks.sign_in_path(org, url("overview"))
    return [OverviewWarning("warn", "Connect your institution's account", detail, sign_in)]


def _link_requests(actor: Actor) -> Iterator[OverviewWarning]:
    if waiting := link_requests.waiting_for(actor).count():
        title = f"{counted(waiting, 'link request waits', 'link requests wait')} for a gateway admin"
        detail = "A sign-in or a SCIM push brought someone's name without proof."
        yield OverviewWarning("warn", title, detail, url("link-requests"))


def _gateway() -> Iterator[OverviewWarning]:
    async def problem() -> str | None:
        return runtime.gateway().problem()

    if reason := async_to_sync(problem)():
        yield OverviewWarning(
            "bad", "The gateway is refusing calls", f"Tell its operator: {reason}.", url("requests")
        )


def _servers(actor: Actor) -> Iterator[OverviewWarning]:
    found = outages()
    # A server is named after a model, which someone with roles on teams alone may not be allowed.
    if actor.sees_everything or actor.readable_orgs:
        for pool, broken in found.broken.items():
            title = f"{counted(len(broken), 'server')} down in {pool}"
            yield OverviewWarning("bad", title, "; ".join(broken), url("fair-share"))
    if not all(model.working for model in found.models.values()):
        usable = (model.name for model in usable_models(actor) if not model.is_retired)
        if down := [name for name in usable if name in found.models and not found.models[name].working]:
            title = f"{counted(len(down), 'model has', 'models have')} no working server"
            yield OverviewWarning("bad", title, ", ".join(down), url("models"))


def _retirements(actor: Actor) -> Iterator[OverviewWarning]:
    now, models = timezone.now(), runtime.gateway().catalogue.models.values()
    due = {model.name for model in models if now < (model.retires_at or now) <= now + RETIRING_WITHIN}
    for model in usable_models(actor) if due else ():
        if model.name in due:
            title = f"{model.name} retires on {model.retires_at:%Y-%m-%d}"
            yield OverviewWarning("warn", title, "Calls to it are refused from then on.", url("models"))


def _failures(usage: Selection) -> Iterator[OverviewWarning]:
    counts = total_usage(usage.during(Days.through(today(), today())), ["failed_requests", "requests"])
    failed, requests = counts.values()
    if failed > FAILING_FRACTION * requests:
        title = f"{counted(failed, 'request')} failed today"
        yield OverviewWarning("warn", title, f"Out of {requests:,}.", url("requests", outcome="errors"))


def _keys(actor: Actor) -> Iterator[OverviewWarning]:
    live = Key.objects.visible_to(actor).live()
    due = live.aggregate(
        expiring=Count("pk", filter=Q(expires_at__lte=timezone.now() + EXPIRING_WITHIN)),
        unrotated=Count("pk", filter=Q(rotation__failure__gt="")),
        lapsing=Count("pk", filter=Q(lapses_at__lte=timezone.now() + NOTICE)),
    )
    if expiring := due["expiring"]:
        title = f"{counted(expiring, 'key expires', 'keys expire')} within {EXPIRING_WITHIN.days} days"
        yield OverviewWarning(
            "warn", title, "Calls with an expired key are refused.", url("keys", state="expiring")
        )
    if lapsing := due["lapsing"]:
        title = f"{counted(lapsing, 'key lapses', 'keys lapse')} within {NOTICE.days} days"
        detail = "A key is suspended unless its owner signs in through their institution."
        yield OverviewWarning("warn", title, detail, url("keys", state="lapsing"))
    if unrotated := due["unrotated"]:
        title = f"{counted(unrotated, 'key')} cannot be rotated"
        detail = "A new secret could not be written to Vault. Each key's page says why."
        yield OverviewWarning("bad", title, detail, url("keys", state="unrotated"))
    if known := held_roles.known_to_former_admins(live).count():
        title = f"{counted(known, 'key is', 'keys are')} known to a former admin"
        yield OverviewWarning(
            "warn", title, "Rotating a key ends their use of it.", url("keys", state="known")
        )
