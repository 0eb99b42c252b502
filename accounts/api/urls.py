from django.urls import path

from accounts.api import keys

urlpatterns = [
    path("keys", keys.KeyList.as_view(), name="keys"),
    path("keys/<slug:key_id>", keys.KeyDetail.as_view(), name="key"),
]
