"""Makes the streams of a request's attempts into one, as if a single engine had sent it without a break.

It stands between the engine and the meter, so nothing after it has to know of pauses. Events pass on only as
far as the last checkpoint, since the client cannot give back what a pause would make the engine say again.
"""

from collections.abc import Callable, Iterator
from typing import Any

from budgets.money import Tokens
from proxy.endpoints.answers import END_MARK, event_data, read_object, write_json
from proxy.endpoints.completion_meter import choices_of
from proxy.endpoints.meter import count, openai_tokens, timings_tokens
from proxy.engines.resuming import Progress, Step
from proxy.engines.sse import EventReader

# With more than this since the last checkpoint, the client has waited long enough, and is sent them.
MAX_HELD_TOKENS = 64
# What is kept is reported in these steps, so that not every token is an entry in the account of memory.
SIZE_STEP = 4096


class Splice(EventReader):
    def __init__(self, progress: Progress, on_pausable: Callable[[bool], None]) -> None:
        """`on_pausable` hears of a change in `can_pause`, before the event that causes it passes."""
        super().__init__()
        self.progress, self._on_pausable = progress, on_pausable
        # False while events have passed beyond the last checkpoint, and for good past the point of no return.
        self.can_pause, self._is_past_return = True, False
        # Whether any event has passed. Until then, a new attempt is simply a first one.
        self.has_begun = self._is_resumed = False
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._head: dict[str, Any] = {}
        self._latest_checkpoint = b""
        # The first attempt's. To a later one, the answer so far is a part of the prompt.
        self._prompt: Tokens | None = None

    @property
    def size(self) -> int:
        return super().size + (self.progress.size + self._held_bytes) // SIZE_STEP * SIZE_STEP

    @property
    def latest_checkpoint(self) -> bytes:
        """The event as it came, if it passed unchanged but for its token's ID, and nothing has come since."""
        return b"" if super().size or self._is_resumed or not self.can_pause else self._latest_checkpoint

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for event in super().feed(chunk):
            if self._take(event):
                passing, self._held, self._held_bytes, self.has_begun = self._held, [], 0, True
                yield from passing

    def rest(self) -> bytes:
        """An event that was cut off counts for nothing, unless it is an error."""
        event_data(super().rest())
        return b""

    def rewind(self) -> None:
        """Gets ready for the next attempt."""
        super().__init__()
        self.progress.rewind()
        self._held, self._held_bytes, self._is_resumed = [], 0, True

    def _take(self, event: bytes) -> bool:
        """Holds the event, and says whether all that is held may pass."""
        progress, came, self._latest_checkpoint = self.progress, event, b""
        event = progress.without_prompt(event)
        if (data := _data_of(event)) is None:
            return False
        if data == END_MARK:
            self.can_pause = False
            self._hold(event)
            return True
        chunk = read_object(data)
        choices_of(chunk)
        step = progress.add(chunk)
        if not self._head:
            self._head = {field: chunk[field] for field in ("id", "created") if field in chunk}
        if not (self._prompt or progress.resumed_at):
            self._prompt = openai_tokens(chunk.get("usage")) or timings_tokens(chunk.get("timings"))
        if self._is_resumed:
            if step is Step.OPENING:
                return False
            event = b"data: " + write_json(self._as_first_attempt(chunk))
        self._hold(progress.without_additions(event))
        if step is Step.CHECKPOINT and event is came:
            self._latest_checkpoint = event
        return self._may_pass_after(step)

    def _may_pass_after(self, step: Step) -> bool:
        if step is Step.NO_RETURN:
            self._is_past_return = True
        elif step is not Step.CHECKPOINT and not self._is_held_too_long():
            return not self.can_pause or (step is Step.OPENING and len(self._held) == 1)
        if self.can_pause != (can_pause := step is Step.CHECKPOINT and not self._is_past_return):
            self.can_pause = can_pause
            self._on_pausable(can_pause)
        return True

    def _is_held_too_long(self) -> bool:
        return max(self.progress.produced - self.progress.kept, len(self._held)) > MAX_HELD_TOKENS

    def _hold(self, event: bytes) -> None:
        self._held.append(event)
        self._held_bytes += len(event)

    def _as_first_attempt(self, chunk: dict[str, Any]) -> dict[str, Any]:
        earlier, prompt = self.progress.resumed_at, self._prompt
        if prompt and isinstance(usage := chunk.get("usage"), dict):
            completion = earlier + count(usage, "completion_tokens")
            usage["prompt_tokens"], usage["completion_tokens"] = prompt.prompt, completion
            usage["total_tokens"] = prompt.prompt + completion
            _correct(usage, "prompt_tokens_details", "cached_tokens", prompt.cached)
            _correct(usage, "completion_tokens_details", "reasoning_tokens", self.progress.reasoning_tokens)
        if prompt and isinstance(timings := chunk.get("timings"), dict):
            timings["cache_n"], timings["prompt_n"] = prompt.cached, prompt.prompt - prompt.cached
            timings["predicted_n"] = earlier + count(timings, "predicted_n")
        return chunk | self._head


def _data_of(event: bytes) -> bytes | None:
    is_one_line = event.startswith(b"data: {") and b"\n" not in event
    return event.removeprefix(b"data: ") if is_one_line else event_data(event)


def _correct(usage: dict[str, Any], details: str, field: str, tokens: int) -> None:
    if isinstance(usage.get(details), dict) and field in usage[details]:
        usage[details][field] = tokens
