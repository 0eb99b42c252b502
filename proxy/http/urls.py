from django.urls import path

from proxy.http import fairshare, monitoring

urlpatterns = [
    path("admin/fairshare", fairshare.FairShare.as_view(), name="fairshare"),
    path("healthz", monitoring.healthz, name="healthz"),
    path("metrics", monitoring.metrics, name="metrics"),
]
