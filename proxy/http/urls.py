from django.urls import path

from proxy.http import fairshare, monitoring, statements

urlpatterns = [
    path("admin/fairshare", fairshare.FairShare.as_view(), name="fairshare"),
    path("admin/statements", statements.Statements.as_view(), name="statements"),
    path("healthz", monitoring.healthz, name="healthz"),
    path("metrics", monitoring.metrics, name="metrics"),
]
