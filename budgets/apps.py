from django.apps import AppConfig


class BudgetsConfig(AppConfig):
    name = "budgets"

    def ready(self) -> None:
        # Imported here, since they need the models.
        from accounts.changes import adding_tags
        from budgets.tags import check_new_tags

        adding_tags.connect(check_new_tags)
