from django.urls import path

from budgets.api import budgets, usage

urlpatterns = [
    path("budgets", budgets.BudgetList.as_view(), name="budgets"),
    path("budgets/increase", budgets.Increase.as_view(), name="budget-increase"),
    path("spend", usage.Spend.as_view(), name="spend"),
    path("usage.csv", usage.UsageCsv.as_view(), name="usage-csv"),
    path("requests/<slug:request_id>", usage.RequestDetail.as_view(), name="request"),
]
