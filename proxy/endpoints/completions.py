"""Chat completions and text completions."""

from abc import abstractmethod

from llmflow.core.config.schema import Model
from proxy.endpoints import fields, tools
from proxy.endpoints.base import Endpoint
from proxy.endpoints.completion_meter import CompletionMeter
from proxy.endpoints.prepared import Body, Work
from proxy.errors import invalid

_NOT_IN_ANY_ENGINE = {
    "functions": 'No engine takes "functions". Send them as "tools", and "function_call" as "tool_choice".',
    "audio": 'No model here can answer with audio. Leave out "audio".',
}


class Completions(Endpoint):
    kind = "chat"
    can_fall_back = True
    meter = CompletionMeter

    @abstractmethod
    def count_prompts(self, body: Body) -> int: ...

    @abstractmethod
    def is_beyond_llamacpp(self, body: Body) -> bool: ...

    def normalise(self, body: Body, model: Model) -> Work:
        prompts, choices = self.count_prompts(body), _choices(body)
        stated = _stated_limit(body)
        if (limit := fields.capped(stated, model)) is not None:
            body["max_tokens"] = limit
        work = Work(
            generates=True,
            prompts=prompts,
            choices=choices,
            sequences=prompts * body.get("best_of", choices),
            # Asked for none, an engine that does not refuse generates one token.
            max_tokens=1 if limit == 0 else limit,
            added_limit="max_tokens" if limit and stated is None else "",
            is_beyond_llamacpp=self.is_beyond_llamacpp(body),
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

    def normalise(self, body: Body, model: Model) -> Work:
        fields.refuse(body, _NOT_IN_ANY_ENGINE)
        tools.normalise_choice(body)
        return super().normalise(body, model)

    def is_beyond_llamacpp(self, body: Body) -> bool:
        return isinstance(body.get("tool_choice"), dict)


class TextCompletions(Completions):
    name = "completions"
    path = "/v1/completions"

    def count_prompts(self, body: Body) -> int:
        if "prompt_embeds" in body:
            raise invalid("prompt_embeds", 'The gateway cannot size "prompt_embeds". Send text or token IDs.')
        return fields.count_inputs(body, "prompt")

    def is_beyond_llamacpp(self, body: Body) -> bool:
        if not body.get("suffix"):
            body.pop("suffix", None)
        return fields.flag(body, "echo") or "suffix" in body or "best_of" in body


def _choices(body: Body) -> int:
    # llama.cpp's n_cmpl beats n. Older vLLMs generate best_of sequences to return n.
    if (alias := fields.integer(body, "n_cmpl")) is not None:
        body["n"] = alias
        del body["n_cmpl"]
    choices = fields.integer(body, "n") or 1
    if (fields.integer(body, "best_of") or 1) <= choices:
        body.pop("best_of", None)
    return choices


def _stated_limit(body: Body) -> int | None:
    """Takes out three spellings, and reads them in llama.cpp's order. There, -1 means no limit."""
    spellings = ("n_predict", "max_completion_tokens", "max_tokens")
    stated = [fields.integer(body, spelling, minimum=-1) for spelling in spellings]
    for spelling in spellings:
        body.pop(spelling, None)
    return next((value for value in stated if value is not None and value >= 0), None)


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
