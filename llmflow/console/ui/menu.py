"""The sections of the console. Everyone has them all, each narrowed to what they may see."""

from typing import Any

from llmflow.console.ui.headers import Header
from llmflow.console.ui.links import url

# A route's name is also its icon's.
_GROUPS = {
    "": {"overview": "Overview", "fair-share": "Fair share"},
    "Build": {"models": "Models", "playground": "Playground", "keys": "Keys"},
    "Spend": {"usage": "Usage", "requests": "Requests", "budgets": "Budgets"},
    "Manage": {"orgs": "Organisations", "teams": "Teams", "people": "People", "audit": "Audit log"},
}


def menu_for(path: str, header: Header) -> list[tuple[str, list[dict[str, Any]]]]:
    here = header.trail[0].url if header.trail else path
    return [
        (group, [_entry(route, label, here) for route, label in sections.items()])
        for group, sections in _GROUPS.items()
    ]


def _entry(route: str, label: str, here: str) -> dict[str, Any]:
    address = url(route)
    return {"icon": route, "label": label, "url": address, "is_current": address == here}
