from django.urls import include, path

urlpatterns = [
    path("admin/", include("accounts.api.urls")),
    path("admin/", include("budgets.api.urls")),
    path("", include("proxy.urls")),
]

handler404 = "accounts.api.errors.not_found"
handler500 = "accounts.api.errors.server_error"
