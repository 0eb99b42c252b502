from django.urls import include, path

urlpatterns = [
    path("admin/", include("accounts.api.urls")),
    path("admin/", include("budgets.api.urls")),
    path("admin/", include("accounts.identity.urls")),
    path("admin/", include("llmflow.leavers.urls")),
    path("admin/", include("accounts.invitations.urls")),
    path("scim/v2", include("accounts.scim.urls")),
    path("", include("proxy.http.urls")),
    path("", include("llmflow.console.urls")),
]

handler404 = "accounts.api.errors.not_found"
handler500 = "accounts.api.errors.server_error"
