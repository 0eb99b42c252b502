from django.http import HttpRequest, HttpResponseBase
from django.urls import re_path, resolve
from django.views.decorators.csrf import csrf_exempt

from accounts.scim.errors import error_response
from llmflow.core import config


@csrf_exempt
def enter(request: HttpRequest, rest: str = "") -> HttpResponseBase:
    """Resolves the route on demand, so that a gateway that gets no SCIM request never imports pydantic."""
    if not config.current().scim_blocks:
        return error_response(404, "This gateway has no scim block.")
    route = resolve(f"/{rest.strip('/')}", urlconf="accounts.scim.routes")
    return route.func(request, **route.kwargs)


urlpatterns = [re_path(r"^(?P<rest>/[\s\S]*)?\Z", enter, name="scim")]
