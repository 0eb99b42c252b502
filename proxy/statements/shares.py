"""How far each organisation's share of each pool was honoured over some days."""

from decimal import Decimal
from typing import NamedTuple

from accounts.actor import Actor
from budgets.periods import HOUR
from budgets.reports.ranges import Days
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


def shares_of(actor: Actor, days: Days) -> list[Share]:
    shares = []
    for line in ShareHour.objects.visible_to(actor).during(days).totals("pool", "org"):
        seconds = {name: line[name] for name in SLOT_SECONDS}
        # Borrowed slots do not make up for a share that was withheld.
        honoured = seconds["honoured"] = max(0.0, min(line["entitled"], line["received"] - line["borrowed"]))
        entitled = seconds["entitled"] = line["entitled"] + line["outage"]
        percent = round(Decimal(100 * honoured / entitled), 2) if entitled else None
        hours = {f"{name}_slot_hours": round(Decimal(value / HOUR), 6) for name, value in seconds.items()}
        shares.append(Share(pool=line["pool"], org=line["org"], honoured_percent=percent, **hours))
    return shares
