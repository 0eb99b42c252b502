from django.urls import path

from llmflow.leavers import api

urlpatterns = [
    path("orgs/<name:org>/people/<name:name>/offboard", api.Offboard.as_view(), name="offboard"),
    path("orgs/<name:org>/people/<name:name>/readmit", api.Readmit.as_view(), name="readmit"),
]
