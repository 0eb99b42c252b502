"""What differs by API: checking, rewriting, metering and errors. Only these paths reach an engine."""

from proxy.endpoints.audio.endpoints import Transcriptions, Translations
from proxy.endpoints.base import Endpoint
from proxy.endpoints.completions import ChatCompletions, TextCompletions
from proxy.endpoints.error_formats import OPENAI, ErrorFormat
from proxy.endpoints.messages import ANTHROPIC, CountTokens, Messages
from proxy.endpoints.pooling import Embeddings, Rerank, Score
from proxy.endpoints.responses import Responses
from proxy.endpoints.tokens import Detokenize, Tokenize

_GENERATING = ChatCompletions(), TextCompletions(), Responses(), Messages()
_OTHERS = CountTokens(), Embeddings(), Rerank(), Score(), Tokenize(), Detokenize()

# Those whose body is JSON.
ENDPOINTS: dict[str, Endpoint] = {
    path: endpoint for endpoint in (*_GENERATING, *_OTHERS) for path in (endpoint.path, *endpoint.aliases)
}
ALL_ENDPOINTS = ENDPOINTS | {endpoint.path: endpoint for endpoint in (Transcriptions(), Translations())}


def error_format_for(path: str) -> ErrorFormat:
    if path in ENDPOINTS:
        return ENDPOINTS[path].error_format
    return ANTHROPIC if path.startswith(f"{Messages.path}/") else OPENAI
