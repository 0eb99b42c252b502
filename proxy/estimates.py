"""What to bill when the engine's count is missing or covers only part of the work."""

from budgets.money import Tokens
from proxy.metering import Meter
from proxy.request import Request

# Tokens a second for one sequence, until the model has finished a request to learn from.
DEFAULT_TOKEN_RATE = 20.0
# How far each finished request moves the model's rate.
SMOOTHING = 0.1


class Estimator:
    def __init__(self) -> None:
        self._token_rates: dict[str, float] = {}

    def bill(self, request: Request, meter: Meter, run_seconds: float) -> tuple[Tokens | None, Tokens]:
        """The engine's count, if it gave one, and the tokens to charge for."""
        if counted := meter.counted():
            if meter.done and counted.completion and run_seconds > 0:
                self._learn(request.model.name, counted.completion / request.work.sequences / run_seconds)
            return counted, meter.extrapolate(counted)
        return None, Tokens(request.prompt_estimate, self._completion(request, meter, run_seconds))

    def _learn(self, model: str, rate: float) -> None:
        known = self._token_rates.get(model, rate)
        self._token_rates[model] = known + SMOOTHING * (rate - known)

    def _completion(self, request: Request, meter: Meter, run_seconds: float) -> int:
        work = request.work
        if work.stream or not work.generates:
            return meter.events
        tokens = round(run_seconds * self._token_rates.get(request.model.name, DEFAULT_TOKEN_RATE))
        return work.sequences * min(tokens, work.max_tokens or request.model.context_length or tokens)
