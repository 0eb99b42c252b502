from django.urls import path

from proxy import api, monitoring

urlpatterns = [
    path("admin/fairshare", api.FairShare.as_view(), name="fairshare"),
    path("healthz", monitoring.healthz, name="healthz"),
    path("metrics", monitoring.metrics, name="metrics"),
]
