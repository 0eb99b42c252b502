"""Keeps the hold and the advance of a request that states no length ahead of what it has produced."""

import math
from collections.abc import Callable
from functools import partial

from proxy.errors import ApiError
from proxy.limits.estimates import most_output, step_of
from proxy.pipeline.running import RunningRequest
from proxy.pipeline.stream import OutgoingStream

# Reading the engine's count means decoding it, so that is done only after so many bytes of events.
BYTES_BETWEEN_LOOKS = 1024


def keep_covered(running: RunningRequest, stream: OutgoingStream, stop: Callable[[Exception], None]) -> None:
    if running.spending.is_topped_up:
        running.meter.is_topped_up = True
        stream.after_write = _TopUps(running, stream.resume, stop).after_write


class _TopUps:
    """It asks when half a step is left. If it is refused, it asks again each time that the rest halves."""

    def __init__(
        self, running: RunningRequest, resume: Callable[[], None], stop: Callable[[Exception], None]
    ) -> None:
        self._running, self._resume, self._stop = running, resume, stop
        request = running.prepared
        # These count the output tokens of all sequences together.
        self._step, self._covered, self._produced = step_of(request), running.spending.first_output, 0
        is_bounded = request.work.max_tokens or request.model.context_length
        self._most = most_output(request) if is_bounded else math.inf
        self._ask_when_left = self._step // 2
        self._unseen_bytes = 0
        self._may_go_on, self._is_paused = True, False

    def after_write(self, size: int) -> bool:
        """False pauses the engine, so that a fast one cannot outrun the answer from Redis."""
        self._unseen_bytes += size
        if self._unseen_bytes >= BYTES_BETWEEN_LOOKS and self._may_go_on:
            self._unseen_bytes = 0
            self._look()
            self._is_paused = not self._may_go_on
        return self._may_go_on

    def _look(self) -> None:
        meter = self._running.meter
        if meter.done or self._covered >= self._most:
            return
        produced = meter.most_produced()
        stride, self._produced, left = produced - self._produced, produced, self._covered - produced
        # By the next look, what is covered may have run out.
        is_last_chance = left <= 2 * stride
        if is_last_chance or left <= self._ask_when_left:
            wanted = int(min(max(self._covered, produced) + self._step, self._most))
            self._may_go_on, self._ask_when_left = False, left // 2
            on_answer = partial(self._on_answer, wanted, is_last_chance)
            self._running.spending.top_up(wanted, on_answer)

    def _on_answer(self, wanted: int, is_last_chance: bool, refusal: ApiError | None) -> None:
        if refusal is None:
            self._covered, self._ask_when_left = wanted, self._step // 2
        elif is_last_chance and not self._running.meter.done:
            self._running.is_cut_short = True
            self._stop(refusal)
            return
        self._may_go_on = True
        if self._is_paused:
            self._is_paused = False
            self._resume()
