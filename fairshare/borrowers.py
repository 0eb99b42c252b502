"""The running borrowers, and which of them to stop in order to free some slots."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count

from fairshare.counts import Counts
from fairshare.held_slots import HeldSlots
from fairshare.tickets import Dispatch


class Borrowers:
    def __init__(self, held_slots: HeldSlots) -> None:
        self._held_slots = held_slots
        # Server -> borrower -> start number, for those whose answer has not begun and for streams under way.
        self._unanswered: defaultdict[str, dict[Dispatch, int]] = defaultdict(dict)
        self._streaming: defaultdict[str, dict[Dispatch, int]] = defaultdict(dict)
        self._starts = count()
        # Borrower -> start number, for those that were told to stop and have not yet finished.
        self.stopping: dict[Dispatch, int] = {}
        self.stopping_on_server: Counts[str] = Counts()
        self._stopping_by_org: Counts[str] = Counts()

    def add(self, dispatch: Dispatch) -> None:
        self._unanswered[dispatch.server][dispatch] = next(self._starts)

    def remove(self, dispatch: Dispatch) -> int:
        """Returns the borrower's start number, or -1 for a plain request whose answer had begun."""
        if dispatch in self.stopping:
            self._count_stopping(dispatch, -dispatch.slots)
            return self.stopping.pop(dispatch)
        if dispatch in self._unanswered[dispatch.server]:
            return self._unanswered[dispatch.server].pop(dispatch)
        return self._streaming[dispatch.server].pop(dispatch, -1)

    def answer_began(self, dispatch: Dispatch, pausable: bool) -> None:
        start = self.remove(dispatch)
        if start >= 0 and pausable:
            self._unanswered[dispatch.server][dispatch] = start
        elif start >= 0 and dispatch.ticket.streams:
            self._streaming[dispatch.server][dispatch] = start

    def mark_stopping(self, dispatch: Dispatch) -> None:
        self.stopping[dispatch] = self.remove(dispatch)
        self._count_stopping(dispatch, dispatch.slots)

    def is_mid_answer(self, dispatch: Dispatch) -> bool:
        return dispatch in self._streaming[dispatch.server]

    def harm(self, victims: list[Dispatch]) -> tuple[int, int, int]:
        """Sorts sets of victims, best first: fewest streams cut, fewest requests, then the latest start."""
        starts = [
            (self._streaming if self.is_mid_answer(victim) else self._unanswered)[victim.server][victim]
            for victim in victims
        ]
        return sum(map(self.is_mid_answer, victims)), len(victims), -min(starts, default=0)

    def victims(
        self, server: str, slots: float, owner: str, reserved: Mapping[str, int], streams: bool
    ) -> list[Dispatch] | None:
        """Borrowers that together free this many slots, or None if there are not enough."""
        chosen: list[Dispatch] = []
        taken: Counts[str] = Counts()
        for dispatch in self._newest_first(server, streams):
            if slots <= 0:
                break
            org = dispatch.ticket.org
            left = self._held_slots.of(org) - self._stopping_by_org[org] - taken[org] - dispatch.slots
            if org != owner and left >= reserved.get(org, 0):
                chosen.append(dispatch)
                taken.add(org, dispatch.slots)
                slots -= dispatch.slots
        if slots > 0:
            return None
        # A victim with several slots may free so many that some chosen before it can be spared.
        for dispatch in chosen[::-1]:
            if slots + dispatch.slots <= 0:
                chosen.remove(dispatch)
                slots += dispatch.slots
        return chosen

    def _newest_first(self, server: str, streams: bool) -> Iterator[Dispatch]:
        yield from reversed(self._unanswered[server])
        if streams:
            streaming = self._streaming[server]
            yield from sorted(streaming, key=streaming.__getitem__, reverse=True)

    def _count_stopping(self, dispatch: Dispatch, slots: int) -> None:
        self.stopping_on_server.add(dispatch.server, slots)
        self._stopping_by_org.add(dispatch.ticket.org, slots)
