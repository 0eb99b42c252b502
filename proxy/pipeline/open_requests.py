"""Keeps the waiting and running requests, and ends those of a caller who has lost the right to make them."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from accounts.callers import KEYS, Caller, Place, acting_for, caller_with
from accounts.change_log import ChangeLog
from accounts.directory import Directory
from accounts.models import Names
from budgets.ledger import Record
from llmflow.core.db.queries import DatabaseUnavailable, run_query
from llmflow.core.jobs import Job
from proxy.endpoints.prepared import PreparedRequest
from proxy.errors import AccessEnded, ApiError, cannot_check_key, key_suspended, network_not_allowed
from proxy.limits.estimates import Bill
from proxy.pipeline.batch_line import LineState
from proxy.pipeline.request import Request

# How soon a check that the database did not answer is tried again.
RETRY_SECONDS = 1
# The requests that are ended before other work gets a turn. Each has to leave its queue and write a record.
ENDED_AT_ONCE = 16


class Progress(Protocol):
    record: Record
    prepared: PreparedRequest
    is_paused: bool

    def bill_so_far(self) -> Bill | None: ...


@dataclass(slots=True, eq=False)
class OpenRequest:
    caller: Caller
    request: Request
    progress: Progress
    # How many changes there had been when the caller was last known to have the right.
    changes_seen: int
    stop: Callable[[Exception], None]
    among: "dict[str, OpenRequest]"

    def __enter__(self) -> None:
        self.among[self.request.id] = self

    def __exit__(self, *exception: object) -> None:
        del self.among[self.request.id]

    def refusal(self, caller: Caller | None) -> ApiError | None:
        """`caller` is as the database has it now."""
        if caller is None or not caller.valid_until:
            message = "The key was revoked or rotated, or its person or team disabled."
            return ApiError(401, "invalid_api_key", message)
        line = self.request.line
        # A line that is under way ends first. Stopped now and run again later, it would be paid for twice.
        if caller.why_suspended and not (line and line.state is not LineState.WAITING):
            return key_suspended(caller.why_suspended)
        if not (line or caller.may_call_from(self.request.client)):
            return network_not_allowed()
        if not caller.may_use(self.progress.record.model):
            return ApiError(404, "model_not_found", "The key's team may no longer use this model.")
        return None


class OpenRequests:
    def __init__(self, changes: ChangeLog, key_cache_ttl: float) -> None:
        self.changes = changes
        # Oldest first.
        self.by_id: dict[str, OpenRequest] = {}
        self.after_change = Job("check-changed-callers", self._check_changed, RETRY_SECONDS)
        # A change that another process made without Redis is announced to nobody.
        self.in_turn = Job("check-all-callers", self._check_all, max(key_cache_ttl, RETRY_SECONDS))

    def watch(
        self,
        caller: Caller,
        request: Request,
        progress: Progress,
        changes_seen: int,
        stop: Callable[[Exception], None],
    ) -> OpenRequest:
        """A block, for which `stop` is called if the right ends. That may be so since `changes_seen`."""
        if self.changes.touches(caller, since=changes_seen):
            self.after_change.wake()
        return OpenRequest(caller, request, progress, changes_seen, stop, self.by_id)

    async def confirm(self, request_id: str) -> None:
        """Comes before each attempt, since a slot can come free sooner than the job reads a change."""
        if self._is_in_doubt(request := self.by_id[request_id]):
            try:
                await self._check([request])
            except DatabaseUnavailable:
                raise cannot_check_key() from None
            # `stop` takes effect at the task's next wait, which must come before the engine is called.
            await asyncio.sleep(0)

    def _is_in_doubt(self, request: OpenRequest) -> bool:
        return self.changes.touches(request.caller, since=request.changes_seen)

    async def _check_changed(self) -> None:
        await self._check([request for request in self.by_id.values() if self._is_in_doubt(request)])

    async def _check_all(self) -> None:
        await self._check(list(self.by_id.values()))

    async def _check(self, requests: list[OpenRequest]) -> None:
        """Empties the list as it goes, which would otherwise keep the bodies of those that have ended."""
        if not requests:
            return
        changes_seen = self.changes.count
        callers = await run_query(_read_again, {request.caller for request in requests})
        ended = 0
        # Newest first, so that a key's waiters have gone before its running requests free their slots.
        while requests:
            request = requests.pop()
            if refusal := request.refusal(callers.get(request.caller)):
                request.stop(AccessEnded(refusal.status, refusal.code, refusal.message))
                if (ended := ended + 1) % ENDED_AT_ONCE == 0:
                    await asyncio.sleep(0)
            else:
                request.changes_seen = changes_seen


def _read_again(callers: Collection[Caller]) -> dict[Caller, Caller | None]:
    keys, names = KEYS.in_bulk({caller.key_id for caller in callers}), Names.load()
    named = {caller.user_id for caller in callers if caller.pseudonym and caller.user_id}
    named.update(*(caller.out_of_reach for caller in callers))
    directory = Directory.read(named) if named else Directory()
    now: dict[Caller, Caller | None] = {}
    for caller in callers:
        if key := keys.get(caller.key_id):
            now[caller] = again = caller_with(key, caller.secret_hash, names)
            if caller.pseudonym and caller.user_id:
                now[caller] = _for_same_person(caller, again, names.current("team", caller.team), directory)
            elif caller.front_end and directory.bars_any(caller.out_of_reach, caller.front_end):
                now[caller] = None
    return now


def _for_same_person(before: Caller, key: Caller, team_name: str, directory: Directory) -> Caller | None:
    """None if the front end may no longer count them in the team that it did."""
    person = directory.people.get(before.user_id or 0)
    teams = directory.teams_of(person, key.front_end) if person and key.front_end else ()
    team = next((team for team in teams if team.name == team_name), None)
    return team and acting_for(key, Place(team, before.user_id), before.pseudonym)
