from django.urls import path, register_converter
from django.urls.converters import StringConverter
from drf_spectacular.views import SpectacularJSONAPIView

from accounts.api import audit, keys, people, restrictions, tree
from accounts.api.base import AdminView


class NameConverter(StringConverter):
    # A NUL is excluded, since PostgreSQL refuses a query that contains one.
    regex = r"[^/\x00]+"


register_converter(NameConverter, "name")


class Schema(SpectacularJSONAPIView, AdminView):
    permission_classes = AdminView.permission_classes


urlpatterns = [
    path("whoami", people.WhoAmI.as_view(), name="whoami"),
    path("users", people.UserList.as_view(), name="users"),
    path("users/<name:name>", people.UserDetail.as_view(), name="user"),
    path("users/<name:name>/tokens", people.TokenList.as_view(), name="tokens"),
    path("users/<name:name>/tokens/<slug:token_id>", people.TokenDetail.as_view(), name="token"),
    path("users/<name:name>/roles", people.RoleList.as_view(), name="roles"),
    path("users/<name:name>/known-keys", keys.KnownKeyList.as_view(), name="known-keys"),
    path("orgs", tree.OrgList.as_view(), name="orgs"),
    path("orgs/<name:name>", tree.OrgDetail.as_view(), name="org"),
    path("teams", tree.TeamList.as_view(), name="teams"),
    path("teams/<name:name>", tree.TeamDetail.as_view(), name="team"),
    path("teams/<name:team>/projects", tree.ProjectList.as_view(), name="projects"),
    path("teams/<name:team>/projects/<name:name>", tree.ProjectDetail.as_view(), name="project"),
    path("teams/<name:team>/models", restrictions.TeamModels.as_view(), name="team-models"),
    path("teams/<name:team>/member-limits", restrictions.TeamMemberLimits.as_view(), name="member-limits"),
    path(
        "teams/<name:team>/member-limits/exceptions",
        restrictions.MemberLimitExceptions.as_view(),
        name="member-limit-exceptions",
    ),
    path("allowlists", restrictions.AllowlistList.as_view(), name="allowlists"),
    path("keys", keys.KeyList.as_view(), name="keys"),
    path("keys/<slug:key_id>", keys.KeyDetail.as_view(), name="key"),
    path("keys/<slug:key_id>/rotate", keys.KeyRotate.as_view(), name="key-rotate"),
    path("keys/<slug:key_id>/signing-secret", keys.KeySigningSecret.as_view(), name="key-signing-secret"),
    path("keys/<slug:key_id>/suspend", keys.KeySuspend.as_view(), name="key-suspend"),
    path("keys/<slug:key_id>/resume", keys.KeyResume.as_view(), name="key-resume"),
    path("keys/<slug:key_id>/rotation", keys.KeySchedule.as_view(), name="key-rotation"),
    path("audit", audit.AuditList.as_view(), name="audit"),
    path("openapi.json", Schema.as_view(), name="openapi"),
]
