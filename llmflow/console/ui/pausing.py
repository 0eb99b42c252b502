"""Whether each model's answers can be paused, as this process's probes have found."""

from typing import NamedTuple

from asgiref.sync import async_to_sync

from llmflow.core.config.schema import Model
from proxy import runtime
from proxy.engines.resume_probes import PATHS, Outcome
from proxy.engines.servers import Server


class Pausing(NamedTuple):
    summary: str
    # Why a server does not pause them. Each is a different reason.
    reasons: list[str]


def pausing() -> dict[str, Pausing]:
    """By the model's name, without those that generate nothing. For a view's thread."""
    return async_to_sync(_pausing)()


async def _pausing() -> dict[str, Pausing]:
    gateway = runtime.gateway()
    found = {
        model.name: _of(model, [gateway.cluster.servers[u.base_url] for u in model.upstreams.values()])
        for model in gateway.catalogue.models.values()
    }
    return {name: each for name, each in found.items() if each}


def _of(model: Model, servers: list[Server]) -> Pausing | None:
    obstacles = [
        obstacle for server in servers if (obstacle := _obstacle(server, model.served_name)) is not None
    ]
    if not obstacles:
        return None
    passed = obstacles.count("")
    summary = (
        "Yes" if passed == len(obstacles) else f"On {passed} of {len(obstacles)} servers" if passed else "No"
    )
    findings = [server.resuming_of(model.served_name, "chat") for server in servers if not server.draining]
    if passed and any(finding and not finding.with_tools for finding in findings):
        obstacles.append("A server pauses no request that declares tools.")
    return Pausing(summary, list(dict.fromkeys(filter(None, obstacles))))


def _obstacle(server: Server, model: str) -> str | None:
    """Empty if there is none. None if the server generates nothing, or is being drained."""
    findings = [server.resuming_of(model, endpoint) for endpoint in PATHS]
    # Chat comes first, and speaks for the model if it has one.
    served = [finding for finding in findings if not finding or finding.outcome is not Outcome.UNSERVED]
    if not served or server.draining or server.facts.audio_path:
        return None
    if not server.pauses_streams:
        return "Pausing is turned off in its pool."
    if server.was_reached and not server.facts.engine:
        return "A server is neither vLLM nor llama.cpp."
    if not (finding := served[0]):
        return "A server has yet to be probed."
    if finding.outcome is Outcome.FAILED:
        return f"A server failed the probe: {finding.reason}."
    if finding.outcome is Outcome.INCONCLUSIVE:
        return f"A server will be probed again: {finding.reason}."
    return ""
