"""The base classes of the admin API's views and request bodies."""

from collections.abc import Mapping
from typing import Any, cast

from django.db.models import QuerySet
from rest_framework import generics, serializers
from rest_framework.response import Response

from accounts.actor import Actor
from accounts.api.bodies import body_of

MAX_INTEGER = 2**31 - 1
PAGING = ("cursor", "limit")


class Input(serializers.Serializer[Any]):
    """A request body. An unknown field is refused, since it is usually a misspelt limit."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping) and (unknown := sorted(set(data) - set(self.fields))):
            raise serializers.ValidationError({unknown[0]: f"Unknown field. Use: {', '.join(self.fields)}."})
        return super().to_internal_value(data)


class Text(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return super().to_internal_value(data)


class Count(serializers.IntegerField):
    def __init__(self, **options: Any) -> None:
        super().__init__(max_value=MAX_INTEGER, **options)

    def to_internal_value(self, data: Any) -> int:
        if type(data) is not int:
            self.fail("invalid")
        return super().to_internal_value(data)


class AdminView(generics.GenericAPIView[Any]):
    # DRF would answer OPTIONS from a `serializer_class`, which these views do not have.
    metadata_class = None

    @property
    def actor(self) -> Actor:
        return cast(Actor, self.request.auth)

    def read(self, body: type[Input]) -> dict[str, Any]:
        serializer = body(data=body_of(self.request))
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)

    def query(self, parameters: type[Input]) -> dict[str, Any]:
        """Validates and returns the query parameters, without empty ones and those for paging."""
        declared = parameters().get_fields()
        self.refuse_parameters_but({*declared, *PAGING})
        given = {name: value for name in declared if (value := self.request.GET.get(name))}
        serializer = parameters(data=given)
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)

    def refuse_parameters_but(self, known: set[str]) -> None:
        """Unknown parameters are refused, since ignoring a misspelt filter would select everything."""
        if unknown := sorted(set(self.request.GET) - known):
            problem = f"Unknown parameter. Use: {', '.join(sorted(known))}."
            raise serializers.ValidationError({unknown[0]: problem})

    def listing(
        self, rows: QuerySet[Any], output: type[serializers.BaseSerializer[Any]], filters: type[Input] = Input
    ) -> Response:
        page = self.paginate_queryset(rows.filter(**self.query(filters)))
        return self.get_paginated_response(output(page, many=True).data)
