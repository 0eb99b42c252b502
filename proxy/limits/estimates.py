"""What to hold before a request runs, and what to bill when the engine did not count all of it."""

from budgets.money import Tokens, cost_of
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import TOKENS_PER_MEDIA, PreparedRequest

# Tokens a second for one sequence, until the model has finished a request to learn from.
DEFAULT_TOKEN_RATE = 20.0
# How far each finished request moves the model's rate.
SMOOTHING = 0.1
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


class Estimator:
    def __init__(self) -> None:
        self._token_rates: dict[str, float] = {}

    def bill(
        self, request: PreparedRequest, meter: Meter, run_seconds: float
    ) -> tuple[Tokens | None, Tokens]:
        """The engine's count, if it gave one, and the tokens to charge for."""
        if counted := meter.counted():
            if meter.done and counted.completion and run_seconds > 0:
                self._learn(request.model.name, counted.completion / request.work.sequences / run_seconds)
            return counted, meter.extrapolate(counted)
        return None, Tokens(request.prompt_estimate, self._completion(request, meter, run_seconds))

    def _learn(self, model: str, rate: float) -> None:
        known = self._token_rates.get(model, rate)
        self._token_rates[model] = known + SMOOTHING * (rate - known)

    def _completion(self, request: PreparedRequest, meter: Meter, run_seconds: float) -> int:
        work = request.work
        if work.stream or not work.generates:
            return meter.events
        tokens = round(run_seconds * self._token_rates.get(request.model.name, DEFAULT_TOKEN_RATE))
        return work.sequences * min(tokens, work.max_tokens or request.model.context_length or tokens)
