"""Each upstream, by the probes that the gateway itself runs, and by those of `vllm.py`."""

import asyncio
import contextlib
from collections.abc import Iterator

from llmflow.core.config import Config
from llmflow.core.config.schema import Model, Pool, Upstream
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.doctor.findings import Finding, Verdict
from llmflow.doctor.joined import catalogue_with_joined
from llmflow.doctor.vllm import check_priorities, check_version
from llmflow.doctor.whispercpp import check_transcription
from proxy.engines.cache_probes import Cache, CacheFindings, probe_cache, probed_endpoints
from proxy.engines.catalogue import Catalogue, ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.doubts import SGLANG, doubts_about
from proxy.engines.facts import ServerFacts, identify
from proxy.engines.kind_probes import Kinds, probe_kinds
from proxy.engines.own_slots import FINDINGS, probe_own_slots
from proxy.engines.resume_probes import PATHS, Outcome, ResumeFinding, probe_resuming

TIMEOUT_SECONDS = 10
RESUME_TIMEOUT_SECONDS = 120

Note = tuple[Verdict, str]


def check_engines(config: Config) -> Iterator[Finding]:
    if not (catalogue := catalogue_with_joined(config)):
        yield Finding(
            Verdict.UNCHECKED, "joined servers", "which there are, since the database cannot be read"
        )
        catalogue = Catalogue.of(config)
    slots = {base_url: server.max_active for base_url, server in catalogue.servers.items()}
    for base_url, server in catalogue.servers.items():
        for model, upstream in server.uses:
            facts, notes = asyncio.run(_check_upstream(server, model, upstream, config))
            slots[base_url] = slots[base_url] or facts.slots
            for verdict, message in notes:
                yield Finding(verdict, f"{model.name} on {upstream.name}", message)
    for pool in catalogue.pools.values():
        in_pool = [slots[server.base_url] for server in catalogue.servers_in(pool.name)]
        takes_joins = any(model.join for model in catalogue.models.values() if model.pool == pool.name)
        verdict, message = _check_capacity(pool, in_pool, takes_joins)
        yield Finding(verdict, f"pool {pool.name}", message)


async def _check_upstream(
    server: ServerEntry, model: Model, upstream: Upstream, config: Config
) -> tuple[ServerFacts, list[Note]]:
    try:
        key = read_token(file, config) if (file := upstream.key_file or model.key_file) else None
    except SecretError as error:
        return ServerFacts(base_url=server.base_url), [(Verdict.FAILED, str(error))]
    with contextlib.closing(EngineClient(server.base_url, config.limits, server.networks)) as client:
        facts = await identify(client, key, TIMEOUT_SECONDS)
        if problem := facts.problem or _wrong_model(model, facts):
            return facts, [(Verdict.FAILED, problem)]
        notes = [*_check_engine(model, facts), *_check_sizes(model, facts, server.max_active)]
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status, _ = await client.ask(config.health.path, None)
            if not 200 <= status < 300:
                notes.append((Verdict.FAILED, f"{config.health.path} answers {status}; correct health.path"))
            notes += _check_kinds(model, facts, await probe_kinds(client, key, facts))
            if facts.audio_path:
                return facts, [*notes, await check_transcription(client, key, facts.audio_path)]
            caches = {
                endpoint: await probe_cache(client, key, facts, model.served_name, endpoint)
                for endpoint in probed_endpoints(facts.engine)
            }
            isolates = config.cache_isolation != "none" and not model.shared_cache
            notes += _check_caches(caches, facts, isolates)
            if isolates and facts.engine == "llamacpp" and caches["chat"] is not Cache.UNSERVED:
                own = await probe_own_slots(client, key, facts)
                notes.append((Verdict.OK if own is Cache.ISOLATED else Verdict.WARNING, FINDINGS[own]))
            if config.pools[model.pool].pause_streams:
                notes += await _check_resuming(client, key, facts, model.served_name)
            # Once for each server, since it fills the server for a moment.
            if facts.engine == "vllm" and upstream is server.uses[0][1]:
                notes.append(await check_priorities(client, key, model.served_name))
        except OSError as error:
            notes.append(
                (Verdict.FAILED, f"a trial request failed ({str(error) or 'no answer'}); see its log")
            )
    return facts, notes


def _wrong_model(model: Model, facts: ServerFacts) -> str | None:
    if model.served_name in facts.names or facts.audio_path:
        return None
    return f'"{model.served_name}" is not served; set upstream_model to one of: {", ".join(facts.models)}'


def _check_engine(model: Model, facts: ServerFacts) -> Iterator[Note]:
    if facts.audio_path:
        yield Verdict.OK, f"it is whisper.cpp, and takes audio at {facts.audio_path}"
        yield (
            Verdict.UNCHECKED,
            "who else can reach it; it has no key, so firewall it from all but the gateway",
        )
        return
    if facts.engine:
        what = f"{facts.engine} {facts.version or 'of unknown version'}"
    else:
        what = "SGLang" if facts.stranger == SGLANG else "an unknown engine"
    yield Verdict.OK, f'it is {what}, accepts the key and serves "{model.served_name}"'
    if facts.engine == "vllm":
        yield from check_version(facts.version)
        yield Verdict.UNCHECKED, "vLLM does not tell its --max-num-seqs; set max_active to the same"
    yield Verdict.UNCHECKED, "who else can reach it; firewall its port from all but the gateway"


def _check_kinds(model: Model, facts: ServerFacts, kinds: Kinds) -> Iterator[Note]:
    for doubt in doubts_about(facts, kinds, [model]):
        yield Verdict.WARNING, doubt
    if kinds:
        yield Verdict.OK, f"it serves {' and '.join(kinds)}"
    elif not model.kind:
        yield Verdict.UNCHECKED, "its kind, so any endpoint may be tried; set kind"


def _check_sizes(model: Model, facts: ServerFacts, max_active: int | None) -> Iterator[Note]:
    if (context := facts.context_of(model.served_name)) and model.context_length not in (None, context):
        yield Verdict.WARNING, f"its context is {context} tokens; correct or remove context_length"
    elif context:
        yield Verdict.OK, f"its context is {context} tokens"
    if facts.slots and max_active and max_active > facts.slots:
        advice = "lower max_active" + ("" if facts.audio_path else ", or raise its --parallel")
        yield Verdict.FAILED, f"it has only {facts.slots} slots; {advice}"


def _check_caches(caches: CacheFindings, facts: ServerFacts, isolates: bool) -> Iterator[Note]:
    if caches["chat"] is Cache.UNKNOWN and facts.engine == "vllm":
        advice = "unless it is a pooling model, start it with --enable-prompt-tokens-details"
        yield Verdict.WARNING, f"it reports no cached tokens, so all are billed as fresh; {advice}"
    if not isolates:
        return
    if isolated := [name for name, cache in caches.items() if cache is Cache.ISOLATED]:
        yield Verdict.OK, f"it keeps cache scopes apart on {', '.join(isolated)}"
    if not facts.engine and caches["chat"] is Cache.UNKNOWN:
        advice = "have it report cached tokens, or turn its prefix cache off"
        yield Verdict.WARNING, f"nothing shows that it keeps cache scopes apart; {advice}"
    if caches.get("messages") is not Cache.ISOLATED:
        yield Verdict.OK, "Messages requests go to it as chat"
    if shared := [name for name, cache in caches.items() if cache is Cache.SHARED and name != "messages"]:
        cause = "callers would share its cache (llama.cpp's do with --pooling last)"
        advice = "use a current vLLM or, if its callers trust each other, set shared_cache = true"
        yield Verdict.FAILED, f"it gets no {' or '.join(shared)} requests, since {cause}; {advice}"


async def _check_resuming(
    client: EngineClient, key: str | None, facts: ServerFacts, model: str
) -> list[Note]:
    cost = "so an owner waits for such a stream to end, and it fails if the server dies"
    if not facts.engine:
        return [(Verdict.WARNING, f"only vLLM and llama.cpp can resume an answer, {cost}; use one of them")]
    endpoints: dict[ResumeFinding, list[str]] = {}
    for endpoint in PATHS:
        finding = await probe_resuming(client, key, facts, model, endpoint, timeout=RESUME_TIMEOUT_SECONDS)
        name = endpoint if finding.with_tools else f"{endpoint} (if it declares no tools)"
        endpoints.setdefault(ResumeFinding(finding.outcome, finding.reason), []).append(name)
    advice = "use a current version and, on vLLM, give a reasoning model its --tool-call-parser"
    notes = []
    for finding, names in endpoints.items():
        what = " and ".join(names)
        if finding.outcome is Outcome.PASSED:
            notes.append((Verdict.OK, f"it resumes {what}, so they can be paused and moved"))
        elif finding.outcome is Outcome.FAILED:
            notes.append((Verdict.WARNING, f"it cannot resume {what} ({finding.reason}), {cost}; {advice}"))
        elif finding.outcome is Outcome.INCONCLUSIVE:
            meanwhile = "the gateway keeps trying, and pauses none until it has proof"
            notes.append((Verdict.UNCHECKED, f"resuming {what}, since {finding.reason}; {meanwhile}"))
    return notes


def _check_capacity(pool: Pool, slots: list[int | None], takes_joins: bool) -> Note:
    if pool.capacity is None and (slots or takes_joins):
        return Verdict.OK, "its capacity follows its servers; the console's Fair share page shows how"
    if not (slots and pool.capacity):
        return Verdict.WARNING, "no model uses it; add a model block"
    if None in slots:
        return Verdict.UNCHECKED, "capacity, since not all its servers' slots are known; set max_active"
    if pool.capacity > (total := sum(filter(None, slots))):
        return Verdict.FAILED, f"capacity promises {pool.capacity} slots of {total}; set capacity = {total}"
    return Verdict.OK, f"capacity {pool.capacity} fits in its servers' {total} slots"
