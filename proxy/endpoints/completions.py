"""Chat completions and text completions."""

from abc import abstractmethod

from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.base import Endpoint
from proxy.endpoints.completion_meter import CompletionMeter
from proxy.endpoints.prepared import Body, Work
from proxy.errors import invalid


class Completions(Endpoint):
    meter = CompletionMeter

    @abstractmethod
    def count_prompts(self, body: Body) -> int: ...

    def normalise(self, body: Body, model: Model) -> Work:
        prompts = self.count_prompts(body)
        work = Work(
            generates=True,
            prompts=prompts,
            sequences=prompts * _choices(body),
            max_tokens=_max_tokens(body, model),
            stream=fields.flag(body, "stream"),
        )
        if work.stream:
            # A beam search sends nothing until it ends, so one that was cut short would go uncounted.
            if fields.flag(body, "use_beam_search"):
                raise invalid("use_beam_search", "A beam search cannot be streamed.")
            ask_for_counts(body, work)
        return work


class ChatCompletions(Completions):
    name = "chat"
    path = "/v1/chat/completions"
    content_fields = ("messages",)

    def count_prompts(self, body: Body) -> int:
        fields.messages(body)
        return 1


class TextCompletions(Completions):
    name = "completions"
    path = "/v1/completions"

    def count_prompts(self, body: Body) -> int:
        if body.get("prompt_embeds") is not None:
            raise invalid("prompt_embeds", 'The gateway cannot size "prompt_embeds". Send text or token IDs.')
        return fields.count_inputs(body, "prompt")


def _choices(body: Body) -> int:
    # llama.cpp's n_cmpl beats n. Older vLLMs generate best_of sequences to return n.
    if (alias := fields.integer(body, "n_cmpl")) is not None:
        body["n"] = alias
        del body["n_cmpl"]
    return max(fields.integer(body, "n") or 1, fields.integer(body, "best_of") or 1)


def _max_tokens(body: Body, model: Model) -> int | None:
    """Folds three spellings into one, taking them in llama.cpp's order. There, -1 means no limit."""
    spellings = ("n_predict", "max_completion_tokens", "max_tokens")
    stated = [fields.integer(body, spelling, minimum=-1) for spelling in spellings]
    for spelling in spellings:
        body.pop(spelling, None)
    limit = fields.capped(next((value for value in stated if value is not None and value >= 0), None), model)
    if limit is not None:
        body["max_tokens"] = limit
    return limit


def ask_for_counts(body: Body, work: Work) -> None:
    """With counts on every chunk, a stream that is cut short is still billed exactly.

    vLLM puts them in `usage` and llama.cpp in `timings`. Each ignores the option for the other's.
    """
    asked = fields.options(body, "stream_options")
    work.wants_usage = fields.flag(asked, "include_usage")
    wanted = {
        "usage": fields.flag(asked, "continuous_usage_stats") and work.wants_usage,
        "timings": fields.flag(body, "timings_per_token"),
    }
    work.wants_running_counts = tuple(field for field, is_wanted in wanted.items() if is_wanted)
    body["stream_options"] = asked | {"include_usage": True, "continuous_usage_stats": True}
    body["timings_per_token"] = True
    # Hidden reasoning sends no chunks, and so no counts.
    body.pop("include_reasoning", None)
