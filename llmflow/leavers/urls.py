from django.urls import path

from llmflow.leavers import api

urlpatterns = [
    path("users/<name:name>/data", api.PersonalData.as_view(), name="personal-data"),
    path("users/<name:name>/erase", api.Erase.as_view(), name="erase"),
    path("orgs/<name:org>/people/<name:name>/offboard", api.Offboard.as_view(), name="offboard"),
    path("orgs/<name:org>/people/<name:name>/readmit", api.Readmit.as_view(), name="readmit"),
]
