from accounts.models.addresses import Address
from accounts.models.audit import AuditEntry, AuditHead
from accounts.models.imports import ImportedItem
from accounts.models.invitations import Invitation
from accounts.models.keys import Key, RotationSchedule
from accounts.models.leavers import Erasure, Offboarding
from accounts.models.mail import Mail
from accounts.models.names import Names
from accounts.models.people import AdminToken, ProviderGroups, RoleBinding, User
from accounts.models.tree import Organisation, Project, Team
