"""Who may use a tag that has a budget. Tags are global, and whoever uses one spends from its budget."""

from collections.abc import Collection
from typing import Any

from django.core.exceptions import ValidationError

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation
from accounts.models.keys import Authority
from budgets.models import Budget, ScopeKind
from llmflow.core import config


def assign(budget: Budget, org: str | None) -> None:
    """Gives the tag of a budget that is being set to one organisation or, with "", shares it.

    With None the tag stays as it is. If this is its first budget, it goes to whoever uses it now.
    """
    if budget.kind != ScopeKind.TAG:
        if org:
            raise ValidationError({"org": "Only a tag's budget takes this."})
        return
    on_tag = Budget.objects.filter(scope=budget.scope)
    if org is None:
        budget.org = first.org if (first := on_tag.first()) else _present_user(budget.name)
        return
    budget.org = Organisation.objects.filter(name=org).first()
    if org and not budget.org:
        raise ValidationError({"org": "There is no such organisation."})
    on_tag.update(org=budget.org)


def check_new_tags(actor: Actor, key: Key, tags: Collection[str], **signal: Any) -> None:
    """Refuses the tags that would let the key spend from a budget that is not its organisation's."""
    is_gateway_admin = rights.admin_authority(actor, None) is not None
    for budget in Budget.objects.filter(scope__in=[f"tag:{tag}" for tag in tags]):
        if budget.org_id:
            if budget.org_id == key.team.org_id:
                continue
            problem = "belongs to another organisation. Choose another tag."
        elif is_gateway_admin or budget.name in config.current().tags.allowed:
            continue
        else:
            problem = "has a budget that organisations share. Ask a gateway admin to put it on this key."
        error = ValidationError(f'The tag "{budget.name}" {problem}', code="permission_denied")
        raise ValidationError({"tags": error})


def _present_user(tag: str) -> Organisation | None:
    """None if the tag is shared on purpose: the file offers it to all, or a gateway admin gave it to keys."""
    if tag in config.current().tags.allowed:
        return None
    orgs, is_chosen_below = set(), False
    for org, tags, bounds in (
        Key.objects.live().exclude(tags=[]).values_list("team__org__name", "tags", "bounds")
    ):
        if tag in tags:
            orgs.add(org)
            is_chosen_below |= tag not in bounds.get("tags", {}).get(str(Authority.GATEWAY.value), ())
    if not is_chosen_below:
        return None
    if len(orgs) > 1:
        message = (
            f"Keys of {' and '.join(sorted(orgs))} have this tag. Name the organisation that it belongs to, "
            'or give "" to let all those keys spend from this budget.'
        )
        raise ValidationError({"org": message})
    return Organisation.objects.get(name=orgs.pop())
