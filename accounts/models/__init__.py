from accounts.models.audit import AuditEntry, AuditHead
from accounts.models.keys import Key
from accounts.models.people import RoleBinding, User
from accounts.models.tree import Organisation, Project, Team

__all__ = ["AuditEntry", "AuditHead", "Key", "Organisation", "Project", "RoleBinding", "Team", "User"]
