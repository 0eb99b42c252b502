"""The only paths that reach an engine."""

from proxy.endpoints.base import Endpoint
from proxy.endpoints.completions import ChatCompletions, TextCompletions
from proxy.endpoints.embeddings import Embeddings
from proxy.errors import OPENAI, Dialect

ENDPOINTS: dict[str, Endpoint] = {
    endpoint.path: endpoint for endpoint in (ChatCompletions(), TextCompletions(), Embeddings())
}

__all__ = ["ENDPOINTS", "Endpoint", "dialect_for"]


def dialect_for(path: str) -> Dialect:
    return ENDPOINTS[path].dialect if path in ENDPOINTS else OPENAI
