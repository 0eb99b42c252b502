from django.urls import path

from accounts.identity import api, views

urlpatterns = [
    path("login", views.login, name="sso-login"),
    path("callback", views.callback, name="sso-callback"),
    path("session", api.CurrentSession.as_view(), name="session"),
    path("logout", api.Logout.as_view(), name="session-logout"),
    path("users/<name:name>/identities", api.IdentityList.as_view(), name="identities"),
    path("sign-ins", api.SignInList.as_view(), name="sign-ins"),
    path("link-requests", api.LinkRequestList.as_view(), name="link-requests"),
    path("link-requests/<slug:code>/confirm", api.LinkRequestConfirm.as_view(), name="link-request-confirm"),
    path("link-requests/<slug:code>/reject", api.LinkRequestReject.as_view(), name="link-request-reject"),
    path("keys/<slug:key_id>/restore", api.KeyRestore.as_view(), name="key-restore"),
]
