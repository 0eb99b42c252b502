"""Which route a path means.

Clients disagree on whether a base URL ends in /v1 or a slash, so every such spelling means the same.
"""

import re
from typing import NamedTuple

from proxy.endpoints import ALL_ENDPOINTS
from proxy.endpoints.tokenizer_info import TOKENIZER_INFO

MODELS = "/v1/models"
USAGE = "/v1/usage"
KEY_INFO = "/key/info"
FILES, BATCHES = "/v1/files", "/v1/batches"
PATHS = (*ALL_ENDPOINTS, TOKENIZER_INFO.path, MODELS, USAGE, KEY_INFO, FILES, BATCHES)
# Room for any model's name twice. Nothing longer is matched against a pattern.
MAX_PATH_LENGTH = 512


class Route(NamedTuple):
    # One of `PATHS`.
    path: str
    # What the path holds of a model's name. It may end in /v1 or a slash that is no part of the name.
    model: str = ""
    # Whether it asks for that model's entry, and not for a list.
    is_entry: bool = False
    # What follows `FILES` or `BATCHES`: an ID, and what to do with it.
    rest: tuple[str, ...] = ()


_EXACT = {path: Route(path) for path in PATHS}
_BY_ENDING = {path.removeprefix("/v1"): path for path in PATHS}
_ENDING = f"(?P<ending>{'|'.join(_BY_ENDING)})/*"
_BASE = r"(?:/(?:v1|openai)?(?=/))*"
_OF_GATEWAY = re.compile(_BASE + _ENDING)
# The second is how Azure's clients name a model.
_OF_MODEL = re.compile(rf"/(?:models|openai/deployments)/(?P<model>.+?){_ENDING}")
_ENTRY = re.compile(rf"(?:/models/.+?/v1|{_BASE})/models/(?P<model>.+)")
_STORED = re.compile(rf"(?:/models/.+?/v1|{_BASE})(?P<ending>/files|/batches)/+(?P<rest>[^/].*?)/*")


def find(path: str) -> Route | None:
    if route := _EXACT.get(path):
        return route
    if len(path) > MAX_PATH_LENGTH:
        return None
    if match := _OF_GATEWAY.fullmatch(path):
        return _EXACT[_BY_ENDING[match["ending"]]]
    if match := _STORED.fullmatch(path):
        return Route(_BY_ENDING[match["ending"]], rest=tuple(match["rest"].split("/")))
    if match := _OF_MODEL.fullmatch(path):
        return Route(_BY_ENDING[match["ending"]], match["model"])
    if match := _ENTRY.fullmatch(path):
        return Route(MODELS, match["model"], is_entry=True)
    return None


def canonical(path: str) -> str:
    """The path as the manual spells it, or unchanged if it means no route."""
    return route.path if (route := find(path)) else path
