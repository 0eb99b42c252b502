from django.urls import path

from proxy.http import admin_batches, fairshare, monitoring, notices, running, server_list, statements

urlpatterns = [
    path("admin/batches", admin_batches.BatchList.as_view(), name="batches"),
    path("admin/batches/<slug:batch_id>", admin_batches.BatchDetail.as_view(), name="batch"),
    path("admin/batches/<slug:batch_id>/cancel", admin_batches.BatchCancel.as_view(), name="batch-cancel"),
    path("admin/fairshare", fairshare.FairShare.as_view(), name="fairshare"),
    path("admin/running", running.Running.as_view(), name="running"),
    path("admin/running/<str:request_id>", running.RunningDetail.as_view(), name="running-request"),
    path("admin/servers", server_list.Servers.as_view(), name="servers"),
    path("admin/servers/<path:name>/drain", server_list.ServerDrain.as_view(), name="server-drain"),
    path("admin/servers/<path:name>/undrain", server_list.ServerUndrain.as_view(), name="server-undrain"),
    path("admin/statements", statements.Statements.as_view(), name="statements"),
    path("admin/notices", notices.NoticeList.as_view(), name="notices"),
    path("admin/notices/<int:notice_id>", notices.NoticeDetail.as_view(), name="notice"),
    path("healthz", monitoring.healthz, name="healthz"),
    path("metrics", monitoring.metrics, name="metrics"),
]
