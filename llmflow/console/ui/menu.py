"""The console's menu. Everyone gets every section, and each shows only what they may see."""

from typing import Any

from llmflow.console.ui.links import url
from llmflow.console.ui.page_headers import PageHeader

# For each heading, route names and their labels. A section's icon has the name of its route.
_GROUPS = {
    "": {"overview": "Overview", "fair-share": "Fair share", "running": "Running", "servers": "Servers"},
    "Build": {"models": "Models", "playground": "Playground", "batches": "Batches", "keys": "Keys"},
    "Spend": {"usage": "Usage", "requests": "Requests", "budgets": "Budgets", "statements": "Statements"},
    "Manage": {"orgs": "Organisations", "teams": "Teams", "people": "People", "audit": "Audit log"},
}


def menu_for(path: str, header: PageHeader) -> list[tuple[str, list[dict[str, Any]]]]:
    here = header.breadcrumbs[0].url if header.breadcrumbs else path
    return [
        (group, [_entry(route, label, here) for route, label in sections.items()])
        for group, sections in _GROUPS.items()
    ]


def _entry(route: str, label: str, here: str) -> dict[str, Any]:
    address = url(route)
    return {"icon": route, "label": label, "url": address, "is_current": address == here}
