"""What every page has in common: the sign-in check, security headers, error pages and the menu."""

import logging
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.core.exceptions import PermissionDenied, SuspiciousOperation
from django.core.paginator import Page, Paginator
from django.db import InterfaceError, OperationalError
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.http.multipartparser import MultiPartParserError
from django.shortcuts import render
from django.utils.encoding import escape_uri_path
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_http_methods

from accounts import change_rates
from accounts.actor import Actor
from accounts.identity import sessions
from budgets.reports.download import download
from budgets.reports.spend import Report
from llmflow.console.ui.links import url
from llmflow.console.ui.menu import menu_for
from llmflow.console.ui.notices import banners_for
from llmflow.console.ui.page_headers import PageHeader
from llmflow.core.db import readers
from llmflow.core.http import GatewayRequest

logger = logging.getLogger(__name__)

PER_PAGE = 25
# Whatever ends access is never refused for its rate, and the playground's calls have their key's limits.
UNCOUNTED_ROUTES = ("-revoke", "-suspend", "-disable", "-offboard", "-remove", "sign-out", "chat")
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

View = Callable[..., HttpResponseBase]


class PageRequest(GatewayRequest):
    """The request that a view with the `@page` decorator receives."""

    actor: Actor
    csrf_token: str


def public(view: View) -> View:
    """Decorates a view that needs no sign-in. It adds security headers, and turns errors into pages."""

    @wraps(view)
    @require_http_methods(["GET", "HEAD", "POST"])
    def guarded(request: GatewayRequest, **names: Any) -> HttpResponseBase:
        response = _explaining_refusals(view, request, names)
        # A page may hold a secret, and must not outlive its session in a shared browser.
        response["Cache-Control"] = "no-store"
        response["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        return response

    return guarded


def page(view: View) -> View:
    """Decorates a view like `public`, and also requires a session and checks the CSRF token.

    If the route gives a lookup as `find`, the view gets what that finds, in place of the names in the URL.
    """

    @public
    @wraps(view)
    def signed_in(
        request: PageRequest, find: Callable[..., Any] | None = None, **names: Any
    ) -> HttpResponseBase:
        if not (who := sessions.current(request)):
            return _to_sign_in(request)
        request.actor, request.csrf_token = who.actor, who.csrf_token
        sessions.check_csrf(request, who)
        if _is_counted(request) and (wait := change_rates.limit.take(who.actor)):
            refusal = _refusal(request, 429, "Too many changes", change_rates.refusal(wait))
            refusal["Retry-After"] = math.ceil(wait)
            return refusal
        return view(request, find(who.actor, **names)) if find else view(request, **names)

    return signed_in


def show(
    request: HttpRequest, template: str, header: PageHeader, status: int = 200, **context: Any
) -> HttpResponse:
    context |= {
        "header": header,
        "here": escape_uri_path(request.path),
        "menu": menu_for(request.path, header),
    }
    # A page that reports a failure must not need the database.
    if status < 500 and "banners" not in context and hasattr(request, "actor"):
        context["banners"] = banners_for(request.actor)
    return render(request, f"console/{template}.html", context, status=status)


def paged(request: HttpRequest, rows: Any, size: int = PER_PAGE) -> Page[Any]:
    return Paginator(rows, size).get_page(request.GET.get("page"))


def csv_download(request: HttpRequest, report: Report, name: str) -> HttpResponseBase:
    response = download(request, report, "csv", for_spreadsheet=True)
    response["Content-Disposition"] = content_disposition_header(True, f"{name}.csv") or ""
    return response


def _is_counted(request: HttpRequest) -> bool:
    route = request.resolver_match.url_name if request.resolver_match else ""
    return request.method == "POST" and not (route or "").endswith(UNCOUNTED_ROUTES)


def _to_sign_in(request: HttpRequest) -> HttpResponse:
    # These headers mark a script, which would follow a redirect and take the sign-in page for its answer.
    if "hx-request" in request.headers or "x-csrf-token" in request.headers:
        return HttpResponse(status=401, headers={"HX-Refresh": "true"})
    return HttpResponseRedirect(url("sign-in", next=request.get_full_path()), status=303)


def _explaining_refusals(view: View, request: GatewayRequest, names: dict[str, Any]) -> HttpResponseBase:
    try:
        # PostgreSQL refuses any query whose text holds a NUL.
        if "\0" in request.path:
            raise Http404
        return view(request, **names)
    except Http404 as error:
        return _refusal(request, 404, "Not found", str(error) or "There is no such page.")
    except PermissionDenied as error:
        return _refusal(request, 403, "Not allowed", str(error))
    except (OperationalError, InterfaceError) as error:
        readers.give_way()
        logger.error("cannot show a page: %s", str(error).partition("\n")[0])
        return _refusal(request, 503, "The database is unavailable", "Try again shortly.")
    except (SuspiciousOperation, MultiPartParserError):
        return _refusal(request, 400, "Not understood", "The request is malformed or too large.")
    except Exception:
        logger.exception("a page failed", extra={"request_id": request.request_id})
        return _refusal(request, 500, "The gateway failed", f"Give its operator {request.request_id}.")


def _refusal(request: HttpRequest, status: int, title: str, reason: str) -> HttpResponse:
    template = "refusal" if hasattr(request, "actor") else "refusal-outside"
    response = show(request, template, PageHeader(title), status, reason=reason)
    # Stops Django from logging the path, which for a sign-in link holds a secret.
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response
