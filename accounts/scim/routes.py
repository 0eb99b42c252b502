"""The routes under /scim/v2. `accounts.scim.urls` imports them at the first request."""

from django.urls import path, re_path

from accounts.scim import filters, views

ID = r"(?P<uuid>[0-9a-f-]{36})"

urlpatterns = [
    path("Users", views.Users.as_view(http_method_names=["get", "post"])),
    path("Users/.search", views.SearchView.as_view(parser=filters.UserSearch)),
    re_path(rf"^Users/{ID}\Z", views.Users.as_view(http_method_names=["get", "put", "patch", "delete"])),
    path("Groups", views.Groups.as_view(http_method_names=["get", "post"])),
    path("Groups/.search", views.SearchView.as_view(parser=filters.GroupSearch)),
    re_path(rf"^Groups/{ID}\Z", views.Groups.as_view(http_method_names=["get", "put", "patch", "delete"])),
    path("", views.SearchView.as_view(http_method_names=["get"])),
    path(".search", views.SearchView.as_view()),
    path("ServiceProviderConfig", views.ServiceProviderConfig.as_view()),
    path("ResourceTypes", views.ResourceTypes.as_view()),
    path("ResourceTypes/<uuid>", views.ResourceTypes.as_view()),
    path("Schemas", views.Schemas.as_view()),
    path("Schemas/<uuid>", views.Schemas.as_view()),
    re_path(r"^(?:Bulk|Me)\Z", views.NoRoute.as_view(status=501, detail="This gateway does not offer that.")),
    re_path(r"", views.NoRoute.as_view(status=404, detail="There is no such route or resource.")),
]
