"""Whether a request means the same to another model, and its answer the same to the client."""

from proxy.endpoints.base import Endpoint
from proxy.endpoints.pooling import has_token_ids
from proxy.endpoints.prepared import Body

# These hold token IDs or ask for them. Another tokenizer would read each as another word.
_TOKEN_FIELDS = frozenset({
    "logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids",
    "return_token_ids", "return_tokens_as_token_ids", "return_tokens",
})  # fmt: skip
_ENCODED_MEDIA = (b'"image_embeds"', b'"audio_embeds"', b'"video_embeds"')


def suits_other_models(endpoint: Endpoint, body: Body, encoded: bytes) -> bool:
    return endpoint.can_fall_back and not (
        any(body[field] for field in _TOKEN_FIELDS.intersection(body))
        or has_token_ids(body.get("prompt"))
        # How llama.cpp's grammars name a token by its ID.
        or "<[" in str(body.get("grammar", ""))
        or any(field in encoded for field in _ENCODED_MEDIA)
    )
