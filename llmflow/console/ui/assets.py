"""Serves static files straight from the installation, so that `collectstatic` is never needed."""

import hashlib
from functools import cache
from pathlib import Path

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import reverse
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import require_safe

CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
HOUR, YEAR = 3600, 365 * 24 * 3600


def url_of_asset(name: str) -> str:
    return f"{reverse('console:asset', args=[name])}?v={_version(name)}"


@require_safe
@gzip_page
def asset(request: HttpRequest, name: str) -> HttpResponse:
    """The file is read whole. Under ASGI, Django does that to a `FileResponse` too, and logs a warning."""
    if not (path := _files().get(name)):
        raise Http404
    lifetime = f"{YEAR}, immutable" if request.GET.get("v") == _version(name) else HOUR
    headers = {"Cache-Control": f"max-age={lifetime}"}
    return HttpResponse(path.read_bytes(), content_type=CONTENT_TYPES[path.suffix], headers=headers)


@cache
def _files() -> dict[str, Path]:
    """Every file that may be served. A requested name is only looked up here, so `..` leads nowhere."""
    folder = settings.FRONT_END_DIR / "static"
    found = (path for path in folder.rglob("*") if path.suffix in CONTENT_TYPES and path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in found}


@cache
def _version(name: str) -> str:
    return hashlib.sha256(_files()[name].read_bytes()).hexdigest()[:12]
