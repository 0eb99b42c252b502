"""The base classes of the admin API's views and request bodies."""

from collections.abc import Mapping
from typing import Any, cast

from django.db.models import QuerySet
from rest_framework import generics, serializers
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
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
    # Whether DELETE names its target in the query. No other change takes parameters.
    deletes_by_query = False
    _has_checked_parameters = False

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if not hasattr(self, (method := request.method or "").lower()):
            return
        if method in ("GET", "HEAD", "DELETE") and (body := body_of(request)):
            problem = f"Unknown field. {method} takes no body."
            raise serializers.ValidationError({min(body): problem} if isinstance(body, dict) else problem)
        if method not in SAFE_METHODS and not (method == "DELETE" and self.deletes_by_query):
            self.refuse_parameters_but(set())

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Response:
        """A read that has not looked at its parameters takes none."""
        if response.status_code < 300 and not self._has_checked_parameters:
            try:
                self.refuse_parameters_but(set())
            except serializers.ValidationError as error:
                response = self.handle_exception(error)
        return super().finalize_response(request, response, *args, **kwargs)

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
        self.refuse_parameters_but({*declared, *(PAGING if self.request.method in SAFE_METHODS else ())})
        given = {name: value for name in declared if (value := self.request.GET.get(name))}
        serializer = parameters(data=given)
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)

    def refuse_parameters_but(self, known: set[str]) -> None:
        """Unknown parameters are refused, since ignoring a misspelt filter would select everything."""
        self._has_checked_parameters = True
        for name, values in sorted(self.request.GET.lists()):
            if name not in known:
                advice = f"Use: {', '.join(sorted(known))}." if known else "This request takes none."
                raise serializers.ValidationError({name: f"Unknown parameter. {advice}"})
            if len(set(values)) > 1 and self.request.method not in SAFE_METHODS:
                raise serializers.ValidationError({name: "Give this parameter once."})

    def listing(
        self, rows: QuerySet[Any], output: type[serializers.BaseSerializer[Any]], filters: type[Input] = Input
    ) -> Response:
        page = self.paginate_queryset(rows.filter(**self.query(filters)))
        return self.get_paginated_response(output(page, many=True).data)
