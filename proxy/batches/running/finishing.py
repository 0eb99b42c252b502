"""Moves a batch's results to its output and error files. Cut short at any point, it can start again."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from django.db import transaction
from django.utils import timezone

from llmflow.core.db.queries import run_query
from proxy.batches import files
from proxy.batches.drafts import Draft
from proxy.batches.input_lines import read_lines, request_of
from proxy.batches.models import Batch, File
from proxy.batches.models.batches import Status
from proxy.batches.running import leases, output_lines
from proxy.batches.running.output_lines import Ending
from proxy.batches.running.results import BYTES_AT_ONCE, LINES_AT_ONCE, numbers_done
from proxy.errors import ApiError


class _Page(NamedTuple):
    last_number: int
    # Whether they failed, and the lines.
    texts: dict[bool, bytes]


async def write_files(batch: Batch) -> None:
    """The files appear in the transaction that ends the batch."""
    async with contextlib.AsyncExitStack() as stack:
        drafts: dict[str, Draft] = {}
        async for has_failed, text in _all_lines(batch):
            if (kind := "error" if has_failed else "output") not in drafts:
                drafts[kind] = await stack.enter_async_context(
                    files.writing(batch.owner, File.Purpose.OUTPUT)
                )
            await drafts[kind].write(text)
        for draft in drafts.values():
            await draft.close()
        await run_query(_end, batch, drafts)


async def remove_results(batch: Batch) -> None:
    while await run_query(_remove_some, batch):
        pass


def final_status(batch: Batch) -> Status:
    if batch.status == Status.CANCELLING:
        return Status.CANCELLED
    if batch.problems:
        return Status.FAILED
    was_late = batch.finalizing_at and batch.finalizing_at >= batch.expires_at
    return Status.EXPIRED if was_late and not 0 < batch.total == batch.completed else Status.COMPLETED


async def _all_lines(batch: Batch) -> AsyncIterator[tuple[bool, bytes]]:
    after = 0
    while page := await run_query(_read_page, batch, after):
        after = page.last_number
        for has_failed, text in page.texts.items():
            yield has_failed, text
    if batch.completed + batch.failed < batch.total and batch.input and not _is_damaged(batch):
        ending = output_lines.CANCELLED if batch.status == Status.CANCELLING else output_lines.EXPIRED
        async for text in _unanswered(batch, batch.input, ending):
            yield True, text


def _is_damaged(batch: Batch) -> bool:
    return final_status(batch) == Status.FAILED


async def _unanswered(batch: Batch, file: File, ending: Ending) -> AsyncIterator[bytes]:
    done = await run_query(numbers_done, batch)
    try:
        async with contextlib.aclosing(read_lines(file)) as lines:
            async for line in lines:
                if line.number not in done:
                    request = await request_of(line, batch.user_id or batch.key_id)
                    yield output_lines.unanswered(request.custom_id, ending)
    except ApiError as error:
        # The results have been paid for, and do not depend on the input.
        if error.code != "file_damaged":
            raise


def _last_of_page(batch: Batch, after: int) -> int:
    """`after` if there is none."""
    sizes = batch.results.filter(number__gt=after).order_by("number").values_list("number", "size")
    room = BYTES_AT_ONCE
    for number, size in sizes[:LINES_AT_ONCE]:
        after, room = number, room - size
        if room <= 0:
            break
    return after


def _read_page(batch: Batch, after: int) -> _Page | None:
    last = _last_of_page(batch, after)
    rows = batch.results.filter(number__gt=after, number__lte=last).order_by("number")
    lines: dict[bool, list[bytes]] = {}
    for number, has_failed, sealed in rows.values_list("number", "has_failed", "sealed"):
        lines.setdefault(has_failed, []).append(batch.open(sealed, f"line {number}"))
    return _Page(last, {has_failed: b"".join(some) for has_failed, some in lines.items()}) if lines else None


def _remove_some(batch: Batch) -> bool:
    return batch.results.filter(number__lte=_last_of_page(batch, 0)).delete()[0] > 0


@transaction.atomic
def _end(batch: Batch, drafts: dict[str, Draft]) -> None:
    leases.lock(batch)
    status = final_status(batch)
    published = {
        f"{kind}_file_id": draft.publish(f"{batch.pk}_{kind}.jsonl", batch.output_seconds).pk
        for kind, draft in drafts.items()
    }
    leases.fenced(batch).update(
        status=status,
        failed=batch.total - batch.completed,
        input=None,
        waits_for="",
        why_waiting="",
        **{f"{status}_at": timezone.now()},
        **published,
    )
