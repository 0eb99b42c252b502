from django.urls import path

from accounts.invitations import api

urlpatterns = [
    path("teams/<name:team>/invitations", api.InvitationList.as_view(), name="invitations"),
    path("invitations/<slug:invitation_id>", api.InvitationDetail.as_view(), name="invitation"),
    path("invitations/<slug:invitation_id>/renew", api.InvitationRenew.as_view(), name="invitation-renew"),
]
