"""How the templates write numbers, times, links and fields."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal

from django import template
from django.forms import BoundField, CheckboxInput, CheckboxSelectMultiple, Select
from django.utils import timezone
from django.utils.html import format_html

from accounts import mail
from accounts.models import Key, Organisation, Team
from budgets import wording
from budgets.models import Budget
from budgets.money import gpu_hours
from budgets.periods import billing_zone
from llmflow.console.ui import assets, audit_words, links
from llmflow.core import config

register = template.Library()
register.filter("url", links.url_of)
register.filter("name", links.name_of)
register.filter("state", links.state_of)
register.filter("who", audit_words.who)
register.filter("by_what", audit_words.by_what)
register.filter("in_words", audit_words.in_words)
register.filter("where", audit_words.where)
register.filter("differences", audit_words.differences)
register.filter("budget_title", wording.title_of)
register.filter("in_hours", wording.in_hours)
register.filter("in_money", wording.in_money)
register.filter("local_time", wording.local_time)
register.simple_tag(assets.url_of_asset, name="asset")
register.simple_tag(mail.is_set_up, name="has_relay")


@register.filter
def allowlists(holder: Organisation | Team | Key) -> list[tuple[str, list[str]]]:
    """Every list that its calls must pass, from the gateway's down, with whose each is."""
    team = holder.team if isinstance(holder, Key) else holder
    org = team.org if isinstance(team, Team) else team
    allowed = config.current().routes.inference.allow
    is_open = {network.version for network in allowed if not network.prefixlen} == {4, 6}
    lists = {} if is_open else {"the gateway": [str(network) for network in allowed] or ["none"]}
    lists |= {f"the {each._meta.verbose_name}": each.allowlist for each in (org, team, holder)}
    return [(source, networks) for source, networks in lists.items() if networks]


@register.filter
def hours(cost: int) -> str:
    """A cost in nano-GPU-hours, as rounded GPU-hours."""
    return amount(gpu_hours(cost))


@register.filter
def exact_hours(cost: int) -> str:
    return f"{gpu_hours(cost).normalize():,f}"


@register.filter
def billed_hours(hours: Decimal) -> str:
    """GPU-hours in a column of a statement, where the decimal points have to line up."""
    return f"{hours:,.6f}"


@register.filter
def money(value: Decimal) -> str:
    return f"{value:,f}"


@register.filter
def by_currency(amounts: Mapping[str, Decimal]) -> str:
    return " and ".join(f"{money(value)} {currency}" for currency, value in amounts.items()) or "\u2013"


@register.filter
def amount(value: Decimal | float) -> str:
    """Three significant digits at least, so that one short request does not read as nothing."""
    exact = Decimal(value)
    places = min(9, max(0, 2 - exact.adjusted()))
    text = f"{exact:,.{places}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


@register.filter
def compact(number: int) -> str:
    for size, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if number >= size:
            return amount(number / size) + suffix
    return f"{number:,}"


@register.filter
def percent_of(part: float, whole: float) -> str:
    """The width of a bar, from 0 to 100."""
    return f"{min(100, 100 * float(part) / float(whole)) if whole else 100 * bool(part):.2f}"


@register.filter
def duration(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{amount(milliseconds / 1000)} s"


@register.filter
def when(moment: datetime | None, otherwise: str = "Never") -> str:
    if moment is None:
        return otherwise
    year = "" if moment.year == timezone.now().year else f" {moment.year}"
    text = f"{moment.day} {moment:%b}{year}, {moment:%H:%M}"
    exact = f"{moment:%Y-%m-%d %H:%M:%S}"
    return format_html('<time datetime="{}Z" title="{} UTC">{}</time>', exact, exact, text)


@register.filter
def soon(moment: datetime) -> str:
    """A future moment: its time if it is within a day, and otherwise its date, in the billing zone."""
    is_near = moment - timezone.now() < timedelta(days=1)
    local = moment.astimezone(billing_zone())
    return f"at {local:%H:%M %Z}" if is_near else f"on {_day(local)}"


@register.filter
def last_day(end: datetime) -> str:
    return _day((end - timedelta(seconds=1)).astimezone(billing_zone()))


def _day(local: datetime) -> str:
    is_far = abs(local - timezone.now()) > timedelta(days=180)
    return f"{local.day} {local:%b}" + (f" {local.year}" if is_far else "")


@register.filter
def about(budget: Budget) -> str:
    """What follows a budget's name, and tells it from others of that name."""
    kind = budget.get_kind_display()
    if budget.key and budget.key.owner:
        kind += f" of {budget.key.owner}"
    if budget.key or budget.user:
        kind += f" in {budget.team}"
    label = f"Grant {budget.label}" if budget.is_grant else budget.label
    return " · ".join(filter(None, [kind, label, budget.model]))


@register.filter
def control(field: BoundField) -> str:
    """The field's widget, in Bootstrap's classes."""
    widget = field.field.widget
    if isinstance(widget, CheckboxInput | CheckboxSelectMultiple):
        return field.as_widget()
    style = "form-select" if isinstance(widget, Select) else "form-control"
    return field.as_widget(attrs={"class": f"{style} is-invalid" if field.errors else style})


@register.simple_tag
def icon(name: str) -> str:
    sprite = assets.url_of_asset("icons.svg")
    return format_html('<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>', sprite, name)
