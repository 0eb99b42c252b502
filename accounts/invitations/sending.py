"""Carries out a plan, and sends, renews and withdraws invitations."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils import timezone

from accounts import audit, credentials, mail, rights
from accounts.actor import Actor
from accounts.invitations import plans
from accounts.invitations.lists import Entry
from accounts.invitations.plans import Outcome, Step, Terms
from accounts.models import Invitation, Mail, Team
from accounts.services import addresses, people, roles
from accounts.services.base import check_active, conflict, locked_as
from accounts.services.notices import as_text
from llmflow.core.links import absolute

LIFETIME = timedelta(days=30)
MAX_OPEN_IN_A_TEAM = 2000
MAX_MAILS_A_DAY_FROM_A_TEAM = 2000


class Result(NamedTuple):
    steps: list[Step]
    # The path of each link that was not mailed, by address. It is kept nowhere.
    links: dict[str, str]


class PlanChanged(ValidationError):
    pass


def bring_in(actor: Actor, entries: Sequence[Entry], terms: Terms, previewed: str | None = None) -> Result:
    """Does all that the plan says, or nothing. `previewed` is the digest of the plan that was shown."""
    with locked_as(actor, scope := terms.scope) as actor:
        steps = plans.plan(actor, entries, terms)
        if previewed not in (None, plans.digest_of(steps, terms)):
            raise PlanChanged("Something changed since the preview, so nothing was done.", code="conflict")
        names = [step.entry.name for step in steps if step.outcome == Outcome.CREATE]
        known = [step.user for step in steps if step.user and step.outcome not in plans.UNCHANGED]
        created = people.create_users(actor, names) if names else []
        roles.grant_to_all(actor, known + created, terms.role, scope, terms.ends_at)
        invited = [step.address for step in steps if step.outcome in (Outcome.INVITE, Outcome.RENEW)]
        if not (invited and isinstance(scope, Team)):
            return Result(steps, {})
        earlier = {each.address: each for each in scope.invitations.filter(address__in=invited)}
        invitations = [earlier.get(each) or Invitation(address=each, team=scope) for each in invited]
        for each in invitations:
            keeps_end = each.role == terms.role and not each.has_ended
            each.role, each.ends_at = terms.role, terms.ends_at or (each.ends_at if keeps_end else None)
        return Result(steps, _send(actor, scope, invitations, mail.is_set_up()))


def renew(actor: Actor, invitation: Invitation, *, by_mail: bool = True) -> str | None:
    """Replaces its link. Returns the new one's path, unless that is mailed."""
    with locked_as(actor, team := invitation.team) as actor:
        invitation = _read_again(actor, invitation, "renew")
        check_active(team)
        if invitation.has_ended:
            raise ValidationError("The membership's end date has passed. Invite them anew.")
        by_mail = by_mail and mail.is_set_up()
        had = plans.mailed_today()[plans.mailbox(invitation.address)]
        if by_mail and had >= plans.MAX_MAILS_A_DAY_TO_AN_ADDRESS:
            raise ValidationError(plans.TOO_MANY_MAILS)
        return _send(actor, team, [invitation], by_mail).get(invitation.address)


def withdraw(actor: Actor, invitation: Invitation) -> None:
    with locked_as(actor) as actor:
        invitation = _read_again(actor, invitation, "withdraw")
        _cancel_mail([invitation])
        audit.record(
            actor, "invitation.withdrawn", invitation, within=invitation.team, before=_state(invitation)
        )
        invitation.delete()


def states_of(invitations: Sequence[Invitation]) -> dict[str, tuple[str, str]]:
    """By ID: "expired", "sender_left", "handed_over", "mailing", "mail_failed" or "mailed", and any error."""
    mails = Mail.objects.defer("sealed").in_bulk([_mail_id(each) for each in invitations])
    standing, states = {each.pk for each in addresses.standing(invitations)}, {}
    for each in invitations:
        sent = mails.get(_mail_id(each))
        if each.expires_at <= timezone.now():
            states[each.pk] = "expired", ""
        elif each.pk not in standing:
            states[each.pk] = "sender_left", ""
        elif sent and not sent.sent_at:
            states[each.pk] = "mailing" if sent.due_at else "mail_failed", sent.last_error
        else:
            states[each.pk] = "mailed" if each.is_mailed else "handed_over", ""
    return states


def _read_again(actor: Actor, invitation: Invitation, verb: str) -> Invitation:
    if not (current := Invitation.objects.select_related("team__org").filter(pk=invitation.pk).first()):
        raise conflict("id", "This invitation has just been accepted or withdrawn.")
    rights.require(rights.may_grant(actor, current.role, current.team), f"{verb} this invitation")
    return current


def _send(actor: Actor, team: Team, invitations: list[Invitation], by_mail: bool) -> dict[str, str]:
    topic, most = f"{plans.TOPIC}{team.pk}", MAX_MAILS_A_DAY_FROM_A_TEAM
    if by_mail and mail.of_last_day().filter(topic=topic).count() + len(invitations) > most:
        raise ValidationError(f"A team may mail {most:,} invitations a day. Send the rest tomorrow.")
    others = team.invitations.live().exclude(pk__in=[each.pk for each in invitations])
    if others.count() + len(invitations) > MAX_OPEN_IN_A_TEAM:
        raise ValidationError(f"A team may have {MAX_OPEN_IN_A_TEAM:,} open invitations. Withdraw some.")
    _cancel_mail(invitations)
    now, links, events = timezone.now(), {}, []
    for each in invitations:
        action = "invitation.renewed" if each.secret_hash else "invitation.created"
        secret = credentials.new_secret("")
        each.secret_hash, each.is_mailed, each.invited_by = credentials.digest(secret), by_mail, actor.user
        each.sent_at, each.expires_at = now, min(now + LIFETIME, each.ends_at or now + LIFETIME)
        links[each.address] = f"/console/invitation/{secret}"
        events.append(audit.Event(action, each, team, after=_state(each) | {"mailed": by_mail}))
    Invitation.objects.filter(pk__in=[each.pk for each in invitations]).delete()
    Invitation.objects.bulk_create(invitations)
    audit.record_all(actor, events)
    if not by_mail:
        return links
    mail.queue_all([_message(actor, team, each, links[each.address]) for each in invitations], topic=topic)
    return {}


def _message(actor: Actor, team: Team, invitation: Invitation, path: str) -> mail.Message:
    until = f", until {as_text(invitation.ends_at)}" if invitation.ends_at else ""
    body = (
        f"{actor.user or 'The operator'} invites you to the team {team} of {team.org}, "
        f"as {invitation.get_role_display().lower()}{until}.\n"
        f"The team uses language models on a shared GPU cluster. To accept, open:\n\n{absolute(path)}\n\n"
        f"The link works once, until {as_text(invitation.expires_at)}. It is for you alone.\n"
        "If you did not expect this mail, ignore it.\n"
    )
    return mail.Message(invitation.address, f"You are invited to {team}", body, invitation.secret_hash)


def _cancel_mail(invitations: list[Invitation]) -> None:
    """Mail that is still waiting would bring a link that no longer works."""
    Mail.objects.filter(pk__in=[_mail_id(each) for each in invitations]).update(due_at=None, sealed="")


def _mail_id(invitation: Invitation) -> str:
    return mail.id_of(invitation.secret_hash, invitation.address)


def _state(invitation: Invitation) -> dict[str, object]:
    return {"address": invitation.address, "role": invitation.role, "ends_at": invitation.ends_at}
