from accounts.actor import Actor
from accounts.invitations import lists, plans, sending
from tests.support.accounts import OPERATOR


def bring_in(text, scope, by=None, role="member", **terms):
    actor = Actor.for_user(by) if by else OPERATOR
    return sending.bring_in(actor, lists.read_list(text), plans.Terms(scope, role, **terms))


def outcomes_of(result):
    return [step.outcome.value for step in result.steps]
