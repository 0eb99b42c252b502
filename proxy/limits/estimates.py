"""What to hold before a request runs, and what to bill when the engine did not count all of it."""

from collections import defaultdict, deque
from typing import NamedTuple

import orjson

from budgets.money import Tokens, cost_of
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import TOKENS_PER_MEDIA, PreparedRequest
from proxy.endpoints.prompts import prompt_of

# Tokens a second for one sequence, until the model has finished a request to learn from. Like every figure
# that an estimate is billed by, it is low: a client should not pay for what the gateway does not know.
DEFAULT_TOKEN_RATE = 5.0
# A model's rate is the lower quartile of so many of its latest requests.
RATES_KEPT = 32
BILLED_TOKENS_PER_MEDIA = 256
# Held for each sequence when no limit is stated. The engines' own defaults are no guide: vLLM stops a
# text completion at 16 tokens, but its chat and all of llama.cpp may run to the end of the context.
DEFAULT_HELD_TOKENS = 4096
# What a chat template may add to each prompt.
TEMPLATE_TOKENS = 128


def hold_for(request: PreparedRequest) -> int:
    """An upper estimate of the cost. No token of text is shorter than a byte."""
    work, prices = request.work, request.model.cost
    prompt = request.text_bytes + request.media_items * TOKENS_PER_MEDIA + work.prompts * TEMPLATE_TOKENS
    each = DEFAULT_HELD_TOKENS if work.max_tokens is None else work.max_tokens
    if context := request.model.context_length:
        prompt, each = min(prompt, work.prompts * context), min(each, context)
    cached = prompt if prices.cached_per_mtok > prices.input_per_mtok else 0
    return cost_of(Tokens(prompt, work.sequences * each if work.generates else 0, cached), prices)


class Bill(NamedTuple):
    tokens: Tokens
    estimated: bool = False
    # Whether a tokenizer could give a better count of the prompt.
    prompt_is_guessed: bool = False


class TokenRates:
    """How fast each model has lately generated."""

    def __init__(self) -> None:
        self._rates: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=RATES_KEPT))

    def learn(self, model: str, rate: float) -> None:
        self._rates[model].append(rate)

    def of(self, model: str) -> float:
        rates = sorted(self._rates[model])
        return rates[len(rates) // 4] if rates else DEFAULT_TOKEN_RATE


class Estimator:
    """Says what one request is to be charged for, at its end or as it runs."""

    def __init__(self, meter: Meter, rates: TokenRates) -> None:
        self._meter, self._request, self._rates = meter, meter.request, rates
        self._text_tokens: int | None = None
        self._is_tokenized = False

    def bill(self, run_seconds: float) -> Bill:
        meter = self._meter
        if (counted := meter.counted()) is None:
            tokens = Tokens(self._prompt(), self._completion(run_seconds))
            return Bill(self._possible(tokens, Tokens()), True, not self._is_tokenized)
        tokens = meter.extrapolate(counted)
        if is_part := not meter.counts_every_prompt():
            tokens = tokens._replace(prompt=self._prompt())
        elif tokens == counted:
            return Bill(counted)
        return Bill(self._possible(tokens, counted), True, is_part and not self._is_tokenized)

    def learn_rate(self, bill: Bill, run_seconds: float) -> None:
        if self._meter.done and bill.tokens.completion and not bill.estimated and run_seconds > 0:
            request = self._request
            self._rates.learn(
                request.model.name, bill.tokens.completion / request.work.sequences / run_seconds
            )

    def use_tokenizers_count(self, text_tokens: int) -> None:
        self._text_tokens, self._is_tokenized = text_tokens, True

    def _prompt(self) -> int:
        if self._text_tokens is None:
            self._text_tokens = prompt_of(orjson.loads(self._request.body)).guess()
        return self._text_tokens + self._request.media_items * BILLED_TOKENS_PER_MEDIA

    def _completion(self, run_seconds: float) -> int:
        work = self._request.work
        if work.stream or not work.generates:
            return self._meter.events
        return work.sequences * int(run_seconds * self._rates.of(self._request.model.name))

    def _possible(self, tokens: Tokens, counted: Tokens) -> Tokens:
        """No more than the context and `max_tokens` allow, and no less than the engine has counted."""
        work, (prompt, completion, cached) = self._request.work, tokens
        if work.max_tokens is not None:
            completion = min(completion, work.sequences * work.max_tokens)
        if context := self._request.model.context_length:
            prompt = min(prompt, work.prompts * context)
            completion = min(completion, work.sequences * (work.prompts * context - prompt) // work.prompts)
        return Tokens(max(prompt, counted.prompt), max(completion, counted.completion), cached)
