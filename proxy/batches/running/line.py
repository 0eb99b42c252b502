"""One line of a batch, through all its tries. It is its own sink."""

import asyncio
from collections.abc import Callable

from accounts.callers import Caller
from budgets.ledger import Record
from llmflow.core.request_ids import new_request_id
from proxy.batches.input_lines import LineRequest
from proxy.batches.models import Batch
from proxy.batches.running import output_lines
from proxy.batches.running.output_lines import Ending
from proxy.batches.running.results import Result
from proxy.endpoints import ENDPOINTS
from proxy.endpoints.error_formats import OPENAI
from proxy.engines.failures import Fault, UpstreamFailure
from proxy.errors import ApiError, ClientGone
from proxy.pipeline.batch_line import LineState
from proxy.pipeline.interrupts import without_frames
from proxy.pipeline.request import Request
from proxy.pipeline.run import Pipeline

# The request may be the cause of these, so another try would only repeat them.
_LASTING_FAULTS = (Fault.TIMEOUT, Fault.BROKEN_ANSWER, Fault.ERROR)
# How often a line starts again because there was no room for its answer. It may be too large for any.
MAX_MEMORY_LOSSES = 2


class Line:
    def __init__(
        self,
        number: int,
        request: LineRequest,
        on_state: Callable[["Line"], None],
        on_record: Callable[[Record], None],
    ) -> None:
        self.number, self._request, self.size = number, request, len(request.body)
        self._on_state, self._on_record = on_state, on_record
        self.crashes = self._memory_losses = 0
        self.was_cut_short = False
        self.reset()

    def reset(self) -> None:
        """Comes before each try."""
        self.state = LineState.WAITING
        self.headers: dict[bytes, bytes] = {}
        # What put it off or ended it.
        self.error: ApiError | None = None
        self._record: Record | None = None
        self._answer: bytes | None = None
        self._on_close: Callable[[], None] | None = None
        self._is_withdrawn = False
        self._ending: Ending | None = None

    async def run(self, pipeline: Pipeline, caller: Caller, batch: Batch) -> Result | None:
        """None if it was put off."""
        if self._is_withdrawn:
            return None
        request = Request(
            id=new_request_id(),
            endpoint=ENDPOINTS[batch.endpoint],
            read_body=self._read_body,
            arrived_at=pipeline.parts.clock(),
            tags=batch.tags,
            # So no fallback answers in its place: the lines of a sweep have to be comparable.
            url_model=batch.model,
            line=self,
        )
        try:
            await pipeline.run(caller, request, self)
        finally:
            self._on_close = None
        return self._result(self._record) if self._record else None

    def withdraw(self, ending: Ending | None = None) -> None:
        """With an ending, it pays for an engine's work on it. Without, it is left for whoever goes on."""
        self._is_withdrawn, self._ending = True, ending
        if self._on_close:
            self._on_close()

    def note_state(self, state: LineState) -> None:
        self.state = state
        self._on_state(self)

    def is_put_off_by(self, ending: BaseException) -> bool:
        has_work = self.state is not LineState.WAITING
        if isinstance(ending, ClientGone):
            return not (has_work and self._ending)
        if not isinstance(ending, ApiError):
            return isinstance(ending, asyncio.CancelledError)
        # These would fail every line, and a model may be missing only until this replica has reloaded.
        if ending.code in ("invalid_api_key", "model_not_found"):
            return not has_work
        if ending.code == "memory_full" and has_work:
            self._memory_losses += 1
            return self._memory_losses <= MAX_MEMORY_LOSSES
        if isinstance(ending, UpstreamFailure):
            return ending.fault not in _LASTING_FAULTS
        return ending.status in (429, 503) or ending.code in ("insufficient_quota", "key_suspended")

    def keep(self, record: Record) -> None:
        self._record = record
        self._on_record(record)

    def watch(self, on_room: Callable[[], None], on_close: Callable[[], None]) -> None:
        self._on_close = on_close

    def write(self, events: bytes) -> bool:
        raise RuntimeError("a line's request is never a stream")

    async def finish(self, last: bytes, *, streamed: bool) -> None:
        self._answer = last

    async def fail(self, error: ApiError) -> None:
        self.error = without_frames(error)

    async def _read_body(self) -> bytes:
        return self._request.body

    def _result(self, record: Record) -> Result:
        custom_id, answer = self._request.custom_id, self._answer
        if answer is not None:
            text = output_lines.answered(custom_id, record.id, 200, answer)
            return Result(self.number, text, record, False, output_lines.reasoning_tokens_in(answer))
        if self.error:
            text = output_lines.answered(
                custom_id, record.id, self.error.status, OPENAI.error_body(self.error)
            )
        else:
            text = output_lines.unanswered(custom_id, self._ending or output_lines.CANCELLED, record.id)
        return Result(self.number, text, record, True)
