"""How far each organisation's share of each pool was honoured over some days."""

from decimal import Decimal
from typing import NamedTuple

from accounts.actor import Actor
from budgets.models.usage import INTERRUPTIONS
from budgets.periods import HOUR
from budgets.reports.ranges import Days
from budgets.reports.sources import Selection
from budgets.reports.spend import slot_hours
from budgets.reports.sums import sum_usage
from proxy.models import SLOT_SECONDS, ShareHour


class Share(NamedTuple):
    pool: str
    org: str
    # With every server in service, so an outage lowers the percentage.
    entitled_slot_hours: Decimal
    honoured_slot_hours: Decimal
    honoured_percent: Decimal | None
    borrowed_slot_hours: Decimal
    lent_slot_hours: Decimal
    received_slot_hours: Decimal
    outage_slot_hours: Decimal
    overcommit_slot_hours: Decimal
    pauses: int
    moves: int
    # The part of what it received in which work was thrown away or done again.
    lost_slot_hours: Decimal


def shares_of(actor: Actor, days: Days) -> list[Share]:
    shares = []
    # Like the slot-hours, these are the whole organisation's, also for someone who reads one team's usage.
    interruptions = sum_usage(Selection(Actor.operator(), days), ["pool", "org"], INTERRUPTIONS)
    for line in ShareHour.objects.visible_to(actor).during(days).totals("pool", "org"):
        seconds = {name: line[name] for name in SLOT_SECONDS}
        # Borrowed slots do not make up for a share that was withheld.
        honoured = seconds["honoured"] = max(0.0, min(line["entitled"], line["received"] - line["borrowed"]))
        entitled = seconds["entitled"] = line["entitled"] + line["outage"]
        percent = round(Decimal(100 * honoured / entitled), 2) if entitled else None
        hours = {f"{name}_slot_hours": round(Decimal(value / HOUR), 6) for name, value in seconds.items()}
        pool, org = line["pool"], line["org"]
        pauses, moves, lost_ms = interruptions.get((pool, org), (0, 0, 0))
        hours["lost_slot_hours"] = slot_hours(lost_ms)
        shares.append(
            Share(pool=pool, org=org, honoured_percent=percent, pauses=pauses, moves=moves, **hours)
        )
    return shares
