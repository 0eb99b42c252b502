"""What to hold before a request runs, and what to bill when the engine did not count all of it."""

from collections import defaultdict, deque
from typing import NamedTuple

from budgets.money import Tokens, audio_as_tokens, cost_of, cost_of_audio, rests_on_default_price, usage_of
from llmflow.core.config.schema import Cost
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import PreparedRequest, context_of
from proxy.endpoints.prompts import prompt_of
from proxy.endpoints.rewriting.parsing import decode

# Tokens a second for one sequence, until the model has finished a request to learn from. Like every figure
# that an estimate is billed by, it is low: a client should not pay for what the gateway does not know.
DEFAULT_TOKEN_RATE = 5.0
# A model's rate is the lower quartile of so many of its latest requests.
RATES_KEPT = 32
BILLED_TOKENS_PER_MEDIA = 256
# What an open-ended request holds for each sequence at first, and adds with each top-up.
STEP_TOKENS = 4096
DEFAULT_PRICES = Cost()


def is_open_ended(request: PreparedRequest) -> bool:
    """Whether its client stated no length, and the answer could be longer than one step."""
    work = request.work
    states_length = work.max_tokens is not None and not work.added_limit
    return not states_length and most_output(request) > step_of(request)


def can_top_up(request: PreparedRequest) -> bool:
    """Only the events of a stream show how far an answer has come."""
    return request.work.engine_streams and not request.work.may_hide_all_output and is_open_ended(request)


def most_output(request: PreparedRequest) -> int:
    """The most tokens that all its sequences can generate."""
    work, model = request.work, request.model
    each = context_of(model) if work.max_tokens is None else work.max_tokens
    return work.sequences * min(each, model.context_length or each) if work.generates else 0


def step_of(request: PreparedRequest) -> int:
    return request.work.sequences * STEP_TOKENS


def hold_for(request: PreparedRequest, output: int | None = None) -> int:
    """An upper estimate of the cost, with so many tokens of output or else the whole answer."""
    if request.audio_ms:
        return in_its_class(request, cost_of_audio(request.audio_ms, request.model.cost))
    prompt, prices = request.most_prompt_tokens, request.model.cost
    cached = prompt if prices.cached_per_mtok > prices.input_per_mtok else 0
    tokens = Tokens(prompt, most_output(request) if output is None else output, cached)
    return in_its_class(request, cost_of(tokens, prices))


def in_its_class(request: PreparedRequest, cost: int) -> int:
    """What a cost at the model's prices comes to for this request."""
    return round(cost * request.model.cost.batch_factor) if request.batch else cost


def advance_for(request: PreparedRequest, output: int) -> int:
    """An upper estimate of the tokens, with so many of output. It and its prompt share one context."""
    if request.audio_ms:
        return audio_as_tokens(request.audio_ms)
    work, tokens = request.work, request.most_prompt_tokens + output
    context = request.model.context_length
    return min(tokens, max(work.sequences, work.prompts) * context) if context else tokens


class Bill(NamedTuple):
    tokens: Tokens
    estimated: bool = False
    # Whether a tokenizer could give a better count of the prompt.
    prompt_is_guessed: bool = False
    # A bill for audio has no tokens.
    audio_ms: int = 0

    @property
    def rated_tokens(self) -> int:
        """What counts against `tpm`."""
        return audio_as_tokens(self.audio_ms) if self.audio_ms else self.tokens.total

    def cost(self, prices: Cost) -> int:
        return cost_of_audio(self.audio_ms, prices) if self.audio_ms else cost_of(self.tokens, prices)

    def usage(self, prices: Cost) -> int:
        if self.audio_ms:
            return self.cost(prices) or cost_of_audio(self.audio_ms, DEFAULT_PRICES)
        return usage_of(self.tokens, prices)

    def is_estimate(self, prices: Cost) -> bool:
        if self.audio_ms:
            return prices.stated_audio is None and not prices.is_free
        return self.estimated or rests_on_default_price(self.tokens, prices)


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
        # The meter's events, and the run time at which a bill first saw that many.
        self._last_heard = (0, 0.0)
        # Cleared if the engine failed, since its silence is then not the client's doing.
        self.bills_silence = True

    def bill(self, run_seconds: float) -> Bill:
        if self._request.audio_ms:
            return Bill(Tokens(), audio_ms=self._request.audio_ms)
        meter, silent = self._meter, self._silent_tokens(run_seconds)
        if (counted := meter.counted()) is None:
            tokens = Tokens(self._prompt(), self._completion(run_seconds) + silent)
            return Bill(self._possible(tokens, Tokens()), True, not self._is_tokenized)
        tokens = meter.extrapolate(counted)
        if silent:
            tokens = tokens._replace(completion=tokens.completion + silent)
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

    def guess_text(self) -> int:
        """The tokens of the prompt's text. It reads the body the first time."""
        if self._text_tokens is None:
            self._text_tokens = prompt_of(decode(self._request.body), self._request.work.repeats).guess()
        return self._text_tokens

    def _prompt(self) -> int:
        return self.guess_text() + self._request.media_items * BILLED_TOKENS_PER_MEDIA

    def _completion(self, run_seconds: float) -> int:
        work = self._request.work
        if work.engine_streams or not work.generates:
            return self._meter.events
        return work.sequences * int(run_seconds * self._rates.of(self._request.model.name))

    def _silent_tokens(self, run_seconds: float) -> int:
        """What the engine has generated since its last event, where the client can keep that from coming.

        A running request's bill is worked out every few seconds for its note, which times the silence.
        """
        meter, work = self._meter, self._request.work
        if not (work.may_hide_output and work.engine_streams and self.bills_silence) or meter.done:
            return 0
        if meter.events != self._last_heard[0] or run_seconds < self._last_heard[1]:
            self._last_heard = meter.events, run_seconds
        silence = run_seconds - self._last_heard[1]
        return work.sequences * int(silence * self._rates.of(self._request.model.name))

    def _possible(self, tokens: Tokens, counted: Tokens) -> Tokens:
        """No more than the context and `max_tokens` allow, and no less than the engine has counted."""
        work, (prompt, completion, cached) = self._request.work, tokens
        prompt = min(prompt, self._request.most_prompt_tokens)
        if work.max_tokens is not None:
            completion = min(completion, work.sequences * work.max_tokens)
        if context := self._request.model.context_length:
            completion = min(completion, work.sequences * (work.prompts * context - prompt) // work.prompts)
        return Tokens(max(prompt, counted.prompt), max(completion, counted.completion), cached)
