"""The mail that carries a budget request to those who decide, and their answer back."""

import logging

from accounts import mail
from accounts.models import Address, User
from budgets.admins import Admins
from budgets.models import Budget, BudgetRequest
from budgets.wording import in_hours, local_time, title_of
from llmflow.core import config
from llmflow.core.links import absolute

logger = logging.getLogger(__name__)


def send_request(asked: BudgetRequest) -> None:
    title = title_of(asked.budget)
    body = (
        f"{asked.asked_by} asks for {in_hours(asked.amount)} more on {title}, "
        f"until {local_time(asked.expires_at)}. Their reason:\n\n{_quoted(asked.reason)}\n\n"
        f"Approve or decline it at {_page_of(asked)}\n"
    )
    subject = f"{asked.asked_by} asks for more on {title}"
    _queue(_reachable_deciders(asked.budget), subject, body, f"{asked.pk} was asked")


def send_answer(asked: BudgetRequest) -> None:
    title, decider = title_of(asked.budget), asked.decided_by or "The gateway's operator"
    if asked.approved_amount and asked.approved_until:
        until = local_time(asked.approved_until)
        news = f"{decider} raised {title} by {in_hours(asked.approved_amount)}, until {until}."
    else:
        news = f"{decider} declined your request for {in_hours(asked.amount)} more on {title}."
    body = "\n\n".join(filter(None, [news, _quoted(asked.answer), _page_of(asked)]))
    subject = f"Your request for more on {title} is {asked.outcome}"
    _queue([asked.asked_by], subject, f"{body}\n", f"{asked.pk} was answered")


def _queue(to: list[User | str], subject: str, body: str, once: str) -> None:
    """The overview carries the same news, so a full outbox stops no request and no answer."""
    try:
        mail.queue(to, subject, body, once=once)
    except mail.OutboxFull:
        logger.error("the outbox is full, so no mail says that %s", once)


def _reachable_deciders(budget: Budget) -> list[User | str]:
    """The nearest of them whom mail can reach, or else the operator's addresses."""
    if not (smtp := config.current().alerts.smtp):
        return []
    levels = Admins([budget]).deciders_of(budget).values()
    addresses = Address.objects.of(user for level in levels for user in level)
    return [*next((level for level in levels if any(user.pk in addresses for user in level)), smtp.to)]


def _quoted(text: str) -> str:
    """So that a person's words cannot pass for the gateway's."""
    return "\n".join(f"> {line}" for line in text.splitlines())


def _page_of(asked: BudgetRequest) -> str:
    return absolute(f"/console/budget-requests/{asked.pk}")
