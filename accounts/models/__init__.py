from accounts.models.audit import AuditEntry, AuditHead
from accounts.models.keys import Key, RotationSchedule
from accounts.models.people import AdminToken, RoleBinding, User
from accounts.models.tree import Organisation, Project, Team

__all__ = [
    "AdminToken",
    "AuditEntry",
    "AuditHead",
    "Key",
    "Organisation",
    "Project",
    "RoleBinding",
    "RotationSchedule",
    "Team",
    "User",
]
