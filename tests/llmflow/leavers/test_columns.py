from django.apps import apps
from django.db import models

from accounts.models import User
from llmflow.leavers.columns import TABLES

# Django's tables of permissions and types, to which nothing of ours writes.
NOT_OURS = {"auth", "contenttypes"}


def could_name_a_person(column):
    holds_text = isinstance(
        column, models.CharField | models.TextField | models.JSONField | models.BinaryField
    )
    is_address = isinstance(column, models.GenericIPAddressField)
    return (holds_text and not column.choices) or is_address or column.related_model is User


def test_erasure_knows_every_column_that_could_name_a_person():
    """Put a new column in llmflow/leavers/columns.py, in the group that says what erasure must do with it."""
    stored = [
        f"{model._meta.label}.{column.name}"
        for model in apps.get_models()
        if model._meta.app_label not in NOT_OURS and not model._meta.proxy
        for column in model._meta.fields
        if could_name_a_person(column)
    ]
    known = [f"{table.model._meta.label}.{name}" for table in TABLES for name in table.columns]
    assert set(stored) ^ set(known) == set()
    assert len(known) == len(stored)


def test_a_table_with_columns_about_one_person_says_which_rows_are_theirs():
    assert [
        table.model for table in TABLES if (table.own or table.deleted) and not (table.theirs or table.alike)
    ] == []
