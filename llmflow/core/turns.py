"""Work that clients can cause in floods takes turns, so that the event loop still comes round quickly."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

# Each name leads to the names within it, and the last to its turns. The one served longest ago is first.
_Waiting = OrderedDict[Any, Any]


@dataclass(slots=True)
class _Round:
    turns_left: int
    waiting: _Waiting = field(default_factory=OrderedDict)


class Turns:
    """So many in each round of the loop. Those who wait alternate, however many turns each has asked for."""

    def __init__(self, each_round: int) -> None:
        self.each_round = each_round
        self._rounds: WeakKeyDictionary[asyncio.AbstractEventLoop, _Round] = WeakKeyDictionary()

    @property
    def are_in_use(self) -> bool:
        return asyncio.get_running_loop() in self._rounds

    def take_if_free(self) -> bool:
        this_round = self._this_round()
        if is_free := this_round.turns_left > 0 and not this_round.waiting:
            this_round.turns_left -= 1
        return is_free

    def ask(self, whose: Sequence[Hashable]) -> asyncio.Future[None]:
        """For a turn in a later round. `whose` is widest first, such as an organisation, team and person.

        A future that is done before its turn uses none.
        """
        waiting = self._this_round().waiting
        for name in whose:
            waiting = waiting.setdefault(name, OrderedDict())
        waiting[turn := asyncio.get_running_loop().create_future()] = None
        return turn

    def _this_round(self) -> _Round:
        loop = asyncio.get_running_loop()
        if not (this_round := self._rounds.get(loop)):
            this_round = self._rounds[loop] = _Round(self.each_round)
            loop.call_soon(self._begin_round, loop, this_round)
        return this_round

    def _begin_round(self, loop: asyncio.AbstractEventLoop, this_round: _Round) -> None:
        if not this_round.waiting:
            del self._rounds[loop]
            return
        this_round.turns_left = self.each_round
        while this_round.turns_left and this_round.waiting:
            if not (turn := _take_next(this_round.waiting)).done():
                this_round.turns_left -= 1
                turn.set_result(None)
        loop.call_soon(self._begin_round, loop, this_round)


def _take_next(waiting: _Waiting) -> asyncio.Future[None]:
    first, within = waiting.popitem(last=False)
    turn: asyncio.Future[None] = first if within is None else _take_next(within)
    if within:
        waiting[first] = within
    return turn


# For reading or unpacking the next piece of a large body or answer, which takes up to a few milliseconds.
bulk = Turns(2)
