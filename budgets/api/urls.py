from django.urls import path

from budgets.api import adjustments, asking, budgets, requests, usage

urlpatterns = [
    path("budgets", budgets.BudgetList.as_view(), name="budgets"),
    path("budgets/increase", budgets.Increase.as_view(), name="budget-increase"),
    path("budget-requests", asking.BudgetRequestList.as_view(), name="budget-requests"),
    path("budget-requests/<slug:id>", asking.BudgetRequestDetail.as_view(), name="budget-request"),
    path("budget-requests/<slug:id>/approve", asking.Approve.as_view(), name="budget-request-approve"),
    path("budget-requests/<slug:id>/decline", asking.Decline.as_view(), name="budget-request-decline"),
    path("budget-requests/<slug:id>/withdraw", asking.Withdraw.as_view(), name="budget-request-withdraw"),
    path("adjustments", adjustments.AdjustmentList.as_view(), name="adjustments"),
    path("adjustments/reprice", adjustments.Reprice.as_view(), name="reprice"),
    path("spend", usage.Spend.as_view(), name="spend"),
    path("usage.csv", usage.UsageCsv.as_view(), name="usage-csv"),
    path("requests", requests.RequestList.as_view(), name="requests"),
    path("requests/<slug:request_id>", requests.RequestDetail.as_view(), name="request"),
]
