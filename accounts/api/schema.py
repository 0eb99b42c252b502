"""Adjusts the OpenAPI schema that drf-spectacular generates for the admin API."""

from typing import Any

from drf_spectacular.openapi import AutoSchema

_TEXT = {"type": "string"}
_ERROR = {
    "type": "object",
    "properties": {"message": _TEXT, "type": _TEXT, "code": _TEXT, "param": {**_TEXT, "nullable": True}},
}
_REFUSAL = {
    "description": "A refusal. `param` names the field at fault.",
    "content": {"application/json": {"schema": {"type": "object", "properties": {"error": _ERROR}}}},
}


class AdminSchema(AutoSchema):
    def get_auth(self) -> list[Any]:
        """Only bearer tokens are listed, since sessions are for the console and not for programs."""
        return [{"bearer": []}]

    def get_tags(self) -> list[str]:
        return [self.path.split("/")[2].partition(".")[0]]

    def get_response_serializers(self) -> Any:
        return {204: None} if self.method == "DELETE" else super().get_response_serializers()

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        if operation := super().get_operation(*args, **kwargs):
            operation["responses"].setdefault("default", _REFUSAL)
        return operation


def only_admin_routes(endpoints: list[tuple[str, str, str, Any]]) -> list[tuple[str, str, str, Any]]:
    return [endpoint for endpoint in endpoints if endpoint[0].startswith("/admin/")]
