"""The running borrowers, and which of them to cancel to free some slots."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count

from fairshare.holdings import Holdings, Tally
from fairshare.tickets import Dispatch


class Borrowers:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        # Server -> borrower -> its place in the order of starting.
        self._unanswered: defaultdict[str, dict[Dispatch, int]] = defaultdict(dict)
        self._streaming: defaultdict[str, dict[Dispatch, int]] = defaultdict(dict)
        self._starts = count()
        # Those told to stop that have not yet been reported finished.
        self.leaving: dict[Dispatch, int] = {}
        self.leaving_server: Tally[str] = Tally()
        self._leaving_org: Tally[str] = Tally()

    def add(self, dispatch: Dispatch) -> None:
        self._unanswered[dispatch.server][dispatch] = next(self._starts)

    def remove(self, dispatch: Dispatch) -> int:
        """Returns its place, or -1 if it could no longer be cancelled."""
        if dispatch in self.leaving:
            self._count_leaving(dispatch, -dispatch.slots)
            return self.leaving.pop(dispatch)
        if dispatch in self._unanswered[dispatch.server]:
            return self._unanswered[dispatch.server].pop(dispatch)
        return self._streaming[dispatch.server].pop(dispatch, -1)

    def answer_began(self, dispatch: Dispatch) -> None:
        if (place := self.remove(dispatch)) >= 0 and dispatch.ticket.streams:
            self._streaming[dispatch.server][dispatch] = place

    def evict(self, dispatch: Dispatch) -> None:
        self.leaving[dispatch] = self.remove(dispatch)
        self._count_leaving(dispatch, dispatch.slots)

    def is_mid_answer(self, dispatch: Dispatch) -> bool:
        return dispatch in self._streaming[dispatch.server]

    def harm(self, victims: list[Dispatch]) -> tuple[int, int, int]:
        """Less is better: streams cut, requests cancelled, and how long ago the oldest began."""
        places = [
            (self._streaming if self.is_mid_answer(victim) else self._unanswered)[victim.server][victim]
            for victim in victims
        ]
        return sum(map(self.is_mid_answer, victims)), len(victims), -min(places, default=0)

    def victims(
        self, server: str, slots: float, owner: str, reserved: Mapping[str, int], streams: bool
    ) -> list[Dispatch] | None:
        """Borrowers that together free this many slots, or None if there are not enough."""
        chosen: list[Dispatch] = []
        taken: Tally[str] = Tally()
        for dispatch in self._newest_first(server, streams):
            if slots <= 0:
                break
            org = dispatch.ticket.org
            left = self._holdings.of(org) - self._leaving_org[org] - taken[org] - dispatch.slots
            if org != owner and left >= reserved.get(org, 0):
                chosen.append(dispatch)
                taken.add(org, dispatch.slots)
                slots -= dispatch.slots
        if slots > 0:
            return None
        # A wide victim may have made narrower ones needless.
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

    def _count_leaving(self, dispatch: Dispatch, slots: int) -> None:
        self.leaving_server.add(dispatch.server, slots)
        self._leaving_org.add(dispatch.ticket.org, slots)
