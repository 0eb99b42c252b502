"""The slots that running requests hold: on each server, and by each organisation, team and person."""

from fairshare.counts import Counts
from fairshare.tickets import Dispatch, TreePath


class HeldSlots:
    def __init__(self) -> None:
        self.on_server: Counts[str] = Counts()
        self.by_path: Counts[TreePath] = Counts()
        self.within_share: Counts[str] = Counts()

    def of(self, org: str) -> int:
        return self.by_path.get((org,), 0)

    def take(self, dispatch: Dispatch) -> None:
        self._add(dispatch, dispatch.slots)

    def release(self, dispatch: Dispatch) -> None:
        self._add(dispatch, -dispatch.slots)

    def _add(self, dispatch: Dispatch, slots: int) -> None:
        self.on_server.add(dispatch.server, slots)
        for path in dispatch.ticket.paths:
            self.by_path.add(path, slots)
        if not dispatch.borrowed:
            self.within_share.add(dispatch.ticket.org, slots)
