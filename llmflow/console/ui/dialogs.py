"""A page that asks for one change: a form, or a confirmation."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from django.contrib import messages
from django.core.exceptions import NON_FIELD_ERRORS, PermissionDenied, ValidationError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import Entity, PageLink, url_of
from llmflow.console.ui.page_headers import PageHeader, breadcrumbs_to
from llmflow.console.ui.pages import show

F = TypeVar("F", bound=Form)


def bind(request: HttpRequest, form: type[F], **initial: Any) -> F:
    return form(request.POST if request.method == "POST" else None, initial=initial)


@contextlib.contextmanager
def errors_on(form: Form, renamed: Mapping[str, str] | None = None, denied: str = "") -> Iterator[None]:
    """Shows a service's `ValidationError` beside the field that it names, or else above the form.

    `renamed` maps the service's field names to the form's. If the actor's right depends on a field's value,
    name that field in `denied`, and a `PermissionDenied` is shown beside it.
    """
    try:
        yield
    except PermissionDenied as error:
        if not denied:
            raise
        form.add_error(denied, str(error))
    except ValidationError as error:
        for field, problems in error.update_error_dict({}).items():
            name = (renamed or {}).get(field, field)
            form.add_error(name if name in form.fields else NON_FIELD_ERRORS, ValidationError(problems))


def ask(
    request: HttpRequest,
    form: Form,
    title: str,
    under: Entity | PageLink,
    button: str,
    note: str = "",
    **context: Any,
) -> HttpResponse:
    """Shows a form. Cancelling leads back to `under`."""
    breadcrumbs = [under] if isinstance(under, PageLink) else breadcrumbs_to(under)
    header, status = PageHeader(title, note, breadcrumbs=breadcrumbs), 400 if form.errors else 200
    return show(request, "dialog", header, status, form=form, back=breadcrumbs[-1], button=button, **context)


def confirm(request: HttpRequest, title: str, under: Entity, button: str, effects: list[str]) -> HttpResponse:
    """Lists what a destructive change will do, and asks whether to make it."""
    return ask(request, Form(), title, under, button, effects=effects)


def show_secret(
    request: HttpRequest, title: str, under: Entity, secret: str, note: str = "", **context: Any
) -> HttpResponse:
    """Shows a new secret, once. It answers the POST itself, so that the secret is never stored."""
    header = PageHeader(title, note, breadcrumbs=breadcrumbs_to(under))
    return show(request, "secret", header, secret=secret, then=url_of(under), **context)


def done(request: HttpRequest, message: str, then: Entity | str) -> HttpResponse:
    """Redirects to `then`, which shows the message."""
    messages.success(request, message)
    return HttpResponseRedirect(then if isinstance(then, str) else url_of(then), status=303)


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"
