"""Why a request was slow or refused, in words, from its record. And the same for many at once."""

from collections import Counter
from collections.abc import Iterator
from statistics import median_high
from typing import NamedTuple

from django.db.models import QuerySet

from budgets.models import Outcome, UsageRecord
from llmflow.console.ui.dialogs import counted
from llmflow.console.ui.template_filters import duration

# A phase that takes this long is named as a cause of delay.
NOTABLE_MS = 1000
MAX_ERRORS_NAMED = 3

_REMEDIES = {
    "too_many_refusals": "Too many of the caller's requests had just been refused. Mend those first.",
    "insufficient_quota": "A budget was used up. Its admin can raise it for a while; otherwise it resets.",
    "budget_held": "Running requests held what was left of a budget. A lower max_tokens holds less.",
    "rate_limit_exceeded": "The key or its person went over a limit. Slow down, or have the limit raised.",
    "key_revoked": "The key no longer works, though a client still sends it. Give that client a new one.",
    "key_expired": "The key had expired. An admin of its team can extend it; otherwise make a new one.",
    "key_rotated": "A client still sends the secret that a rotation replaced. Give it the new one.",
    "key_suspended": "The key was suspended. Its page says what resumes it.",
    "request_cancelled": "Its owner or an admin cancelled it. The audit log says who.",
    "network_not_allowed": "An allowlist barred the call's network. The key's page shows those over it.",
    "queue_full": "The queue was full, and this caller had queued the most for their share. Send fewer.",
    "queue_timeout": "No slot came free in time. The fair-share page shows who holds them.",
    "no_healthy_upstream": "None of the model's servers was in service. Tell the gateway's operator.",
    "reclaimed": "It could not be paused, and another request took the slot back. Send it again.",
    "context_length_exceeded": "The prompt and max_tokens do not fit the model's context. Shorten either.",
    "model_not_found": "The model does not exist, or is not on the team's list.",
    "shutting_down": "The gateway was stopping. Send it again.",
}

# By a record's `waited_for`. Its reader may not know of other teams and organisations, so none is named.
_WAITS = {
    "own": "Most slots were held by the same caller's other requests. Send fewer at once.",
    "team": "Most slots were held by other requests of team {team}.",
    "org": "Most slots were held by the teams of {org}.",
    "others": "Other organisations held at least half of the slots.",
    "server": "The pool had room, but the model's own servers were full or on trial.",
    "limit": "Slots were free, but a limit, the pool's headroom or its reclaimable slots kept it out.",
}


class Phase(NamedTuple):
    label: str
    start: int
    length: int


def phases_of(record: UsageRecord) -> list[Phase]:
    """A request's phases, in milliseconds. Only a stream shows when the answer began."""
    total = record.total_ms
    queued = min(record.queue_ms, total)
    phases = [Phase("Waiting for a slot", 0, queued)]
    if record.streamed and record.first_token_ms is not None:
        first = max(queued, record.first_token_ms)
        phases += [Phase("Before the first token", queued, first - queued)]
        phases += [Phase("Writing the answer", first, max(0, total - first))]
    elif record.attempts:
        phases += [Phase("At the engine", queued, total - queued)]
    return phases


def explain(record: UsageRecord) -> list[str]:
    reasons = [*_ending(record), *_delays(record)]
    return reasons or [f"Nothing held it up. It was answered in {duration(record.total_ms)}."]


def explain_many(records: QuerySet[UsageRecord]) -> list[str]:
    """Reads every one of the records, so give it a slice."""
    columns = ("org", "team", "queue_ms", "waited_for", "paused_ms", "error_code", "count")
    rows, reasons = list(records.values_list(*columns, named=True)), []
    if waited := [row for row in rows if row.queue_ms >= NOTABLE_MS]:
        waits = [row.queue_ms for row in waited]
        causes = Counter(_why_it_waited(row.waited_for, row.team, row.org) for row in waited)
        reasons.append(
            f"{len(waited):,} of these {len(rows):,} waited for a slot, typically for "
            f"{duration(median_high(waits))} and at most {duration(max(waits))}. "
            f"{causes.most_common(1)[0][0]}"
        )
    if pauses := [row.paused_ms for row in rows if row.paused_ms >= NOTABLE_MS]:
        reasons.append(f"{len(pauses):,} stood still in mid-answer, for at most {duration(max(pauses))}.")
    errors = Counter[str]()
    for row in rows:
        errors[row.error_code] += row.count
    del errors[""]
    for code, number in errors.most_common(MAX_ERRORS_NAMED):
        reasons.append(f"{number:,} ended with {code}. {_REMEDIES.get(code, '')}")
    return reasons or ["None of these waited or stood still for a second, and none ended with an error."]


def _why_it_waited(waited_for: str, team: str, org: str) -> str:
    return _WAITS.get(waited_for, "").format(team=team, org=org)


def _ending(record: UsageRecord) -> Iterator[str]:
    if record.outcome == Outcome.ABORTED and not record.error_code:
        yield f"The client closed the connection after {duration(record.total_ms)}. Check its timeout."
    elif record.error_code in _REMEDIES:
        yield _REMEDIES[record.error_code]
    elif record.outcome == Outcome.ABORTED:
        yield "Its key lost the right to make it while it ran. What it had used was charged."
    elif record.outcome == Outcome.REFUSED:
        yield f"It was refused with status {record.status}. The answer to the client said what to change."
    elif record.outcome == Outcome.FAILED:
        who = "engine" if record.attempts else "gateway"
        yield f"The {who} failed before any output, so nothing was charged."
    elif record.outcome == Outcome.PARTIAL:
        yield "The answer broke off part-way. What had been written was charged."


def _delays(record: UsageRecord) -> Iterator[str]:
    waiting, *running = phases_of(record)
    if waiting.length >= NOTABLE_MS:
        why = _why_it_waited(record.waited_for, record.team, record.org)
        yield f"It waited {duration(waiting.length)} for a slot. {why}".strip()
    yield from _interruptions(record)
    if running and (slowest := max(running, key=lambda phase: phase.length)).length >= NOTABLE_MS:
        tokens = ""
        if record.audio_ms:
            tokens = f", for {duration(record.audio_ms)} of audio"
        elif record.prompt_tokens is not None:
            tokens = f", for {record.prompt_tokens:,} tokens in and {record.completion_tokens or 0:,} out"
        yield f"It spent {duration(slowest.length)} {slowest.label.lower()}{tokens}."


def _interruptions(record: UsageRecord) -> Iterator[str]:
    # The last reclaim of a stream that was cut is explained as its ending.
    restarts = record.reclaims - record.pauses - (record.error_code == "reclaimed")
    if restarts > 0:
        yield f"It gave way to another request {counted(restarts, 'time')}, and had to start again."
    if record.pauses:
        yield f"It was paused {counted(record.pauses, 'time')} for another request, and kept its answer."
    if record.moves:
        yield f"Its server died or left {counted(record.moves, 'time')}, and it kept its answer."
    if record.paused_ms:
        yield f"Its answer stood still for {duration(record.paused_ms)} in all."
    if record.reclaimed_slot_ms:
        yield f"{duration(record.reclaimed_slot_ms)} of slot time was lost. That was not charged."
    if record.attempts > record.reclaims + record.moves + 1:
        yield f"A server failed it, so it took {record.attempts} attempts."
