"""RFC 7643's resources, loosened where the providers depart from it."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

import pydantic
import scim2_models as scim
from django_scim.constants import SchemaURI
from django_scim.exceptions import SCIMException
from scim2_models import ScimPolicy

from accounts.scim.errors import invalid
from accounts.scim.models import ResourceKind

Document: TypeAlias = dict[str, Any]

ENTERPRISE = SchemaURI.ENTERPRISE_USER
CORE = {ResourceKind.USER.value: SchemaURI.USER, ResourceKind.GROUP.value: SchemaURI.GROUP}

POLICY = ScimPolicy(
    unknown=ScimPolicy.Unknown.ignore,
    remove_value_as_filter=ScimPolicy.RemoveValue.apply,
    unmatched_path_filter=ScimPolicy.UnmatchedPathFilter.create,
)


class Email(scim.Email):
    # scim2-models refuses addresses that real directories contain, such as those under .local.
    value: str | None = None


class Manager(scim.ComplexAttribute):
    # scim2-models requires `value` and `$ref`, but neither Entra ID nor Okta sends `$ref`.
    value: Annotated[str | None, scim.CaseExact.true] = None
    display_name: str | None = None


def as_manager(value: Any) -> Any:
    """Entra ID sends a bare id, an empty one to clear it, or a list of one object."""
    if isinstance(value, str):
        return {"value": value} if value else None
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class EnterpriseUser(scim.EnterpriseUser):
    """A person's place in their institution."""

    manager: Annotated[Manager | None, pydantic.BeforeValidator(as_manager)] = None  # type: ignore[assignment]


class User(scim.User[scim.AnyExtension]):
    """A person who may use the gateway."""

    emails: list[Email] | None = None  # type: ignore[assignment]


MODELS: dict[str, Any] = {ResourceKind.USER: User[EnterpriseUser], ResourceKind.GROUP: scim.Group}


def short_path(urn: str) -> str:
    """An attribute's path in lower case, with the schema's URN only if it is an extension's."""
    path = urn.lower()
    for schema in CORE.values():
        path = path.removeprefix(f"{schema.lower()}:")
    return path


@contextlib.contextmanager
def parsing(scim_type: str | None = None) -> Iterator[None]:
    """Runs scim2-models under `POLICY`, and turns its errors into django-scim2's."""
    try:
        with POLICY:
            yield
    except scim.SCIMException as error:
        # The detail of an error that wraps pydantic's would quote the value, which may be a password.
        cause = error.__cause__
        detail = _from_pydantic(cause).detail if isinstance(cause, pydantic.ValidationError) else error.detail
        raise invalid(detail, scim_type or error.scim_type or "invalidValue") from None
    except pydantic.ValidationError as error:
        raise _from_pydantic(error) from None


def _from_pydantic(error: pydantic.ValidationError) -> SCIMException:
    first = error.errors(include_input=False)[0]
    where = ".".join(map(str, first["loc"]))
    scim_type = first.get("ctx", {}).get("scim_type") or "invalidValue"
    return invalid(f"{where}: {first['msg']}" if where else first["msg"], scim_type)
