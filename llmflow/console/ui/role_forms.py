"""The form that chooses a role and, in a team, its last day."""

from datetime import UTC, date, datetime, time

from django import forms

from accounts import rights
from accounts.actor import Actor
from accounts.models import Organisation, Team
from accounts.roles import Role
from llmflow.console.ui.forms import DayField, Form

_MEANINGS = {
    Role.MEMBER: "creates and uses their own keys",
    Role.VIEWER: "reads everything here, and changes nothing",
    Role.TEAM_ADMIN: "manages the team's people, projects and keys",
    Role.ORG_ADMIN: "manages teams, their people and their budgets",
    Role.PROXY_VIEWER: "reads everything in every organisation",
    Role.PROXY_ADMIN: "may do all that the master key may",
}


class RoleForm(Form):
    role = forms.ChoiceField()
    ends_at = DayField("Last day (UTC)")
    ends_at.required = False
    ends_at.help_text = "After it, the role ends, and their keys in the team stop."

    def offer(self, actor: Actor, scope: Organisation | Team | None) -> None:
        grantable = rights.grantable_roles(actor, scope)
        self.choose_from("role", [(role.value, f"{role.label}: {_MEANINGS[role]}") for role in grantable])
        if not isinstance(scope, Team):
            del self.fields["ends_at"]

    def clean_ends_at(self) -> datetime | None:
        """The day's last second and not the next midnight, so that it reads as the same day everywhere."""
        day: date | None = self.cleaned_data["ends_at"]
        return datetime.combine(day, time(23, 59, 59), UTC) if day else None
