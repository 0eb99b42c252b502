"""A page that asks for one change: a form, or a confirmation."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from django.contrib import messages
from django.core.exceptions import NON_FIELD_ERRORS, PermissionDenied, ValidationError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from llmflow.console.ui.forms import Form
from llmflow.console.ui.headers import Header, trail_to
from llmflow.console.ui.links import Link, Subject, url_of
from llmflow.console.ui.pages import show

F = TypeVar("F", bound=Form)


def bind(request: HttpRequest, form: type[F], **initial: Any) -> F:
    return form(request.POST if request.method == "POST" else None, initial=initial)


@contextlib.contextmanager
def errors_on(form: Form, renamed: Mapping[str, str] | None = None, denied: str = "") -> Iterator[None]:
    """Puts a service's refusal beside the field that it names, or above the form.

    `denied` is a field on whose value the actor's right depends, and so where a denial belongs.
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
    request: HttpRequest, form: Form, title: str, under: Subject | Link, button: str, note: str = ""
) -> HttpResponse:
    return _dialog(request, form, Header(title, note, trail=_trail(under)), button=button)


def confirm(
    request: HttpRequest, form: Form, title: str, under: Subject, button: str, effects: Sequence[str]
) -> HttpResponse:
    return _dialog(request, form, Header(title, trail=_trail(under)), button=button, effects=effects)


def done(request: HttpRequest, message: str, then: Subject | str) -> HttpResponse:
    messages.success(request, message)
    return HttpResponseRedirect(then if isinstance(then, str) else url_of(then), status=303)


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"


def _trail(under: Subject | Link) -> list[Link]:
    return [under] if isinstance(under, Link) else trail_to(under)


def _dialog(request: HttpRequest, form: Form, header: Header, **context: Any) -> HttpResponse:
    status = 400 if form.errors else 200
    return show(request, "dialog", header, status, form=form, back=header.trail[-1], **context)
