"""The slots that running requests hold: on each server, and by each organisation, team and person."""

from fairshare.counts import Counts
from fairshare.tickets import Dispatch, TreePath


class HeldSlots:
    def __init__(self) -> None:
        self.on_server: Counts[str] = Counts()
        self.by_org: Counts[str] = Counts()
        # Teams and people.
        self.by_path: Counts[TreePath] = Counts()
        self.within_share: Counts[str] = Counts()
        # The slots of each one's widest request since it last held nothing, where that is more than one.
        self.widest: dict[TreePath, int] = {}

    def of(self, org: str) -> int:
        return self.by_org.get(org, 0)

    def under(self, path: TreePath) -> int:
        return self.by_path[path] if len(path) > 1 else self.by_org[path[0]]

    def take(self, dispatch: Dispatch) -> None:
        self._add(dispatch, dispatch.slots)
        if dispatch.slots > 1:
            for path in dispatch.ticket.paths:
                self.widest[path] = max(self.widest.get(path, 1), dispatch.slots)

    def release(self, dispatch: Dispatch) -> None:
        self._add(dispatch, -dispatch.slots)
        if self.widest:
            for path in dispatch.ticket.paths:
                if not self.under(path):
                    self.widest.pop(path, None)

    def _add(self, dispatch: Dispatch, slots: int) -> None:
        ticket = dispatch.ticket
        _, team, person = ticket.paths
        self.on_server.add(dispatch.server, slots)
        self.by_org.add(ticket.org, slots)
        self.by_path.add(team, slots)
        self.by_path.add(person, slots)
        if not dispatch.borrowed:
            self.within_share.add(ticket.org, slots)
