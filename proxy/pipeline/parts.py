from collections.abc import Callable
from dataclasses import dataclass

from budgets.ledger import Ledger
from llmflow.core.config import Config
from proxy.endpoints.rewriting.isolation import Isolation
from proxy.engines.catalogue import Catalogue
from proxy.engines.cluster import Cluster
from proxy.limits.budgets import Budgets
from proxy.limits.counters import Counters
from proxy.limits.estimates import TokenRates
from proxy.limits.refused_bodies import RefusedBodies
from proxy.limits.refused_calls import RefusedCalls
from proxy.notices.board import NoticeBoard
from proxy.pipeline.metrics import RequestMetrics
from proxy.pipeline.open_requests import OpenRequests
from proxy.pipeline.unrecorded import Unrecorded
from proxy.scheduling.dispatcher import Dispatcher


@dataclass(frozen=True, slots=True, kw_only=True)
class Parts:
    """The parts of the gateway that a request uses. After a reload, it keeps those that it began with."""

    config: Config
    catalogue: Catalogue
    cluster: Cluster
    isolation: Isolation
    counters: Counters
    budgets: Budgets
    refused_bodies: RefusedBodies
    refused_calls: RefusedCalls
    token_rates: TokenRates
    dispatcher: Dispatcher
    ledger: Ledger
    unrecorded: Unrecorded
    open_requests: OpenRequests
    notices: NoticeBoard
    metrics: RequestMetrics
    clock: Callable[[], float]
    # Gives the parts as they are now, to which a request is fitted before each attempt.
    latest: Callable[[], "Parts"]
