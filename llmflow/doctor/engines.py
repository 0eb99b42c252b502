"""Each upstream, as the gateway would meet it. This generates a token or so on each."""

from collections.abc import Iterator
from typing import Any

import httpx

from llmflow.core.config import Config
from llmflow.core.config.schema import Model, Pool, Upstream
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.doctor.findings import Finding, Verdict
from llmflow.setup.probe import EngineFacts, ProbeError, engine_client, probe
from proxy.endpoints.meter import count
from proxy.engines.catalogue import Catalogue

GENERATION_SECONDS = 60
# Longer than a block of vLLM's cache, which keeps only whole blocks.
MESSAGES = [{"role": "user", "content": "Say OK. " * 20}]

Note = tuple[Verdict, str]


def check_engines(config: Config) -> Iterator[Finding]:
    catalogue = Catalogue.of(config)
    slots = {base_url: server.max_active for base_url, server in catalogue.servers.items()}
    for base_url, server in catalogue.servers.items():
        for model, upstream in server.uses:
            subject = f"{model.name} on {upstream.name}"
            try:
                key = _key_of(model, upstream, config)
                facts = probe(base_url, key)
            except (SecretError, ProbeError) as error:
                yield Finding(Verdict.FAILED, subject, str(error))
                continue
            slots[base_url] = slots[base_url] or facts.slots
            for verdict, message in _check_upstream(model, facts, key, server.max_active, config):
                yield Finding(verdict, subject, message)
    for pool in catalogue.pools.values():
        in_pool = [slots[server.base_url] for server in catalogue.servers_in(pool.name)]
        verdict, message = _check_capacity(pool, in_pool)
        yield Finding(verdict, f"pool {pool.name}", message)


def _key_of(model: Model, upstream: Upstream, config: Config) -> str | None:
    key_file = upstream.key_file or model.key_file
    return read_token(key_file, config) if key_file else None


def _check_upstream(
    model: Model, facts: EngineFacts, key: str | None, max_active: int | None, config: Config
) -> Iterator[Note]:
    if facts.engine != model.engine:
        yield Verdict.FAILED, f'the server looks like {facts.engine}; set engine = "{facts.engine}"'
        return
    if model.served_name not in facts.models:
        served = ", ".join(facts.models)
        yield Verdict.FAILED, f'"{model.served_name}" is not served; set upstream_model to one of: {served}'
        return
    yield Verdict.OK, f'it answers, accepts the key and serves "{model.served_name}"'
    yield from _check_sizes(model, facts, max_active)
    with engine_client(facts.base_url, key, GENERATION_SECONDS) as client:
        try:
            yield from _check_answers(client, model, config)
        except (httpx.HTTPError, ValueError) as error:
            yield Verdict.FAILED, f"a trial request failed ({type(error).__name__}); see the engine's log"
    if model.engine == "vllm":
        yield Verdict.UNCHECKED, "vLLM does not tell its policy; start it with --scheduling-policy priority"
        yield Verdict.UNCHECKED, "vLLM does not tell its --max-num-seqs; set max_active to the same"
    yield Verdict.UNCHECKED, "who else can reach it; firewall its port from all but the gateway"


def _check_sizes(model: Model, facts: EngineFacts, max_active: int | None) -> Iterator[Note]:
    if (context := facts.models[model.served_name]) and context != model.context_length:
        yield Verdict.WARNING, f"its context is {context} tokens; set context_length = {context}"
    if facts.slots and max_active and max_active > facts.slots:
        yield Verdict.FAILED, f"it has only {facts.slots} slots; lower max_active, or raise its --parallel"


def _check_answers(client: httpx.Client, model: Model, config: Config) -> Iterator[Note]:
    if not (health := client.get(config.health.path)).is_success:
        yield Verdict.FAILED, f"{config.health.path} answers {health.status_code}; correct health.path"
    if (usage := _usage_of_repeat(client, "/v1/chat/completions", model)) is None:
        yield Verdict.UNCHECKED, "cached tokens, since it does not chat; that is right for a pooling model"
        return
    if count(usage, "prompt_tokens_details", "cached_tokens"):
        yield Verdict.OK, "it reports cached tokens"
    elif model.engine == "vllm":
        yield Verdict.WARNING, "it reports no cached tokens; start it with --enable-prompt-tokens-details"
    elif config.cache_isolation == "none":
        yield Verdict.WARNING, "it reports no cached tokens; start it with --cache-prompt, or upgrade it"
    if model.engine == "llamacpp" and config.cache_isolation != "none":
        usage = _usage_of_repeat(client, "/v1/messages", model, extra_params={"cache_prompt": False})
        if count(usage, "cache_read_input_tokens"):
            yield Verdict.FAILED, "tenants share its cache on /v1/messages; start it with --no-cache-prompt"


def _usage_of_repeat(client: httpx.Client, path: str, model: Model, **fields: Any) -> object:
    """The usage of a prompt's second sending; None if the engine has no such endpoint."""
    body = {"model": model.served_name, "messages": MESSAGES, "max_tokens": 1, **fields}
    if client.post(path, json=body).status_code in (400, 404, 501):
        return None
    answer = client.post(path, json=body).raise_for_status().json()
    return answer.get("usage", {}) if isinstance(answer, dict) else {}


def _check_capacity(pool: Pool, slots: list[int | None]) -> Note:
    if not slots:
        return Verdict.WARNING, "no model uses it; add a model block"
    if None in slots:
        return Verdict.UNCHECKED, "capacity, since not all its servers' slots are known; set max_active"
    if pool.capacity > (total := sum(filter(None, slots))):
        return Verdict.FAILED, f"capacity promises {pool.capacity} slots of {total}; set capacity = {total}"
    return Verdict.OK, f"capacity {pool.capacity} fits in its servers' {total} slots"
