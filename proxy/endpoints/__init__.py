"""The only paths that reach an engine."""

from proxy.endpoints.base import Endpoint
from proxy.endpoints.completions import ChatCompletions, TextCompletions
from proxy.endpoints.messages import ANTHROPIC, CountTokens, Messages
from proxy.endpoints.pooling import Embeddings, Rerank, Score
from proxy.endpoints.responses import Responses
from proxy.endpoints.tokens import Detokenize, Tokenize
from proxy.errors import OPENAI, Dialect

ENDPOINTS: dict[str, Endpoint] = {
    path: endpoint
    for endpoint in (
        ChatCompletions(),
        TextCompletions(),
        Responses(),
        Messages(),
        CountTokens(),
        Embeddings(),
        Rerank(),
        Score(),
        Tokenize(),
        Detokenize(),
    )
    for path in (endpoint.path, *endpoint.aliases)
}

__all__ = ["ENDPOINTS", "Endpoint", "dialect_for"]


def dialect_for(path: str) -> Dialect:
    if path in ENDPOINTS:
        return ENDPOINTS[path].dialect
    return ANTHROPIC if path.startswith(f"{Messages.path}/") else OPENAI
