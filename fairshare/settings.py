"""The settings of one pool's scheduler, under the names that the configuration file gives them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from fairshare.reservations import Share

DEFAULT_OVERCOMMIT = 2.5


@dataclass(frozen=True, kw_only=True)
class Settings:
    capacity: int
    shares: Mapping[str, Share]
    # Name -> max_active, or None for no limit.
    servers: Mapping[str, int | None]
    # If the capacity follows the servers: what each adds to it. `capacity` is then their sum.
    server_capacities: Mapping[str, int] = field(default_factory=dict)
    # By team, whose names are global. A team that is not here weighs 1.
    weights: Mapping[str, float] = field(default_factory=dict)
    # None if the operator has not set it, and so has not vouched that the engines honour priorities.
    overcommit: float | None = None
    headroom: int = 0
    queue_size: int = 4096
    queue_bytes: int = 256 << 20
    queue_timeout: float = 120.0
    batch_queue_timeout: float = 480.0
    reclaim_after: float = 2.0
    reclaim_streams: bool = False
    pause_streams: bool = True
    max_pause: float = 30.0
    reclaimable_slots: int = 0
    # The servers that are being emptied, rather than failing. Their pausable streams are moved.
    draining: Collection[str] = ()
    # The servers that leave one slot free for the gateway's probes.
    probing: Collection[str] = ()
    half_life: float = 168 * 3600.0

    def following(self, server_capacities: Mapping[str, int], in_service: Collection[str]) -> Self:
        """With the capacity of these servers. What is held back keeps the bounds that it has in a file."""
        left = sum(server_capacities[name] for name in in_service)
        headroom = min(self.headroom, max(0, left - 1))
        return replace(
            self,
            capacity=sum(server_capacities.values()),
            server_capacities=server_capacities,
            headroom=headroom,
            reclaimable_slots=min(self.reclaimable_slots, left - headroom),
        )

    @property
    def lending_factor(self) -> float:
        return self.overcommit or DEFAULT_OVERCOMMIT

    def timeout(self, batch: bool) -> float:
        return self.batch_queue_timeout if batch else self.queue_timeout

    def weight(self, team: str) -> float:
        return self.weights.get(team, 1.0)
