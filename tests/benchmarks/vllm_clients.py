"""The official SDKs against vLLM's own server, which is too large and slow to start for the test suite."""

import json
import tempfile
from functools import partial
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.clients import GENERATIONS, QUESTION, Clients, check_ledger, responses, tokenizer
from tests.support.configuration import model, pool
from tests.support.processes import wait_until
from tests.support.real import engine_server
from tests.support.serve import manage, serving

START_SECONDS = 600


def cache_hits(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    samples = [sample for family in families for sample in family.samples]
    return int(sum(sample.value for sample in samples if sample.name == "vllm:prefix_cache_hits_total"))


def show_ledger(folder, url):
    calls = [responses, *GENERATIONS, tokenizer]
    with serving(folder, 'cache_isolation = "none"', pool(), model(url)) as served:
        counts = check_ledger(served, calls)
    assert all(cached for _, _, cached in counts[1:-1])
    print("Prompt, completion and cached tokens, equal in the SDK and the ledger")
    for call, tokens in zip(calls, counts, strict=True):
        print(f"  {call.__name__:20}{tokens}")


def hits_of_guesses(url, served, send):
    """vLLM's count of hits, and the client's, for a first sending, a colleague's, and the first's repeat."""
    person, colleague, hits = Clients(served), Clients(served), []
    # Messages waits for the gateway's probes, which would otherwise move the counter.
    person.post("/v1/messages", model="chat", messages=QUESTION, max_tokens=1)
    for clients in (person, colleague, person):
        before, told = cache_hits(url), send(clients)[2]
        hits.append((cache_hits(url) - before, told))
    assert hits[0] == hits[1] == (0, 0), hits
    return hits


def chat(clients, prompt):
    usage = clients.openai.chat.completions.create(model="chat", messages=prompt, max_tokens=2).usage
    return usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens


def completions(clients, prompt):
    usage = clients.post("/v1/completions", model="chat", prompt=str(prompt), max_tokens=2).json()["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def show_isolation(folder, url):
    print("Cached tokens by vLLM's counter and as told: a person, a colleague, the person again")
    with serving(folder, pool(), model(url, engine=None)) as served:
        for call in [chat, completions, *GENERATIONS]:
            prompt = [
                {"role": "system", "content": f"{call.__name__}: " + "a secret prefix " * 30},
                *QUESTION,
            ]
            hits = hits_of_guesses(url, served, partial(_with_prompt, call, prompt))
            print(f"  {call.__name__:20}{hits}")
            assert hits[2][0] == hits[2][1] > 0
        print(manage("doctor", "-c", served.config_path).stdout)


def _with_prompt(call, prompt, clients):
    return call(clients, prompt)


def show_pooling(folder, url):
    def call(path, **body):
        def counts(clients):
            return (
                clients.post(path, model="chat", **body).raise_for_status().json()["usage"]["prompt_tokens"],
                0,
                0,
            )

        return counts

    texts = ["Paris is in France.", "Rome is in Italy."]
    bodies = {
        "/v1/embeddings": {"input": texts},
        "/v1/rerank": {"query": "France", "documents": texts},
        "/v2/rerank": {"query": "France", "documents": texts, "top_n": 1},
        "/v1/score": {"queries": "France", "documents": texts},
    }
    with serving(folder, pool(), model(url)) as served:
        for path, body in bodies.items():
            long = json.loads(json.dumps(body).replace("France", "France " * 40))
            print(f"  cached on {path:20}{hits_of_guesses(url, served, call(path, **long))}")
        counts = check_ledger(served, [call(path, **body) for path, body in bodies.items()])
    print("Prompt tokens, equal in the answer and the ledger")
    for path, (prompt, _, _) in zip(bodies, counts, strict=True):
        print(f"  {path:20}{prompt}")


def show_kinds(folder, url):
    """An embedding model refuses a chat, and still reranks."""
    models = model(url, name="embed"), model(url, name="mistaken", extra='kind = "chat"')
    with serving(folder, pool(), *models) as served:
        clients = Clients(served)
        kinds = wait_until(lambda: clients.openai.models.retrieve("embed").kinds, served.process, served.log)
        assert kinds == ["embedding", "rerank"]
        assert clients.post("/v1/embeddings", model="embed", input="a").is_success
        assert clients.post("/v1/rerank", model="embed", query="a", documents=["b"]).is_success
        refusal = clients.post("/v1/chat/completions", model="embed", messages=QUESTION)
        assert "is an embedding model" in refusal.text
        print(report := manage("doctor", "-c", served.config_path).stdout)
    assert "ok         embed on gpu1: it serves embedding and rerank" in report
    assert "warning    mistaken on gpu1: It serves embedding and rerank, not chat" in report


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with engine_server("vllm-server", folder / "log", timeout=START_SECONDS) as url:
            show_ledger(folder / "ledger", url)
            show_isolation(folder / "isolation", url)
        with engine_server(
            "vllm-server", folder / "log", "--runner", "pooling", timeout=START_SECONDS
        ) as url:
            show_pooling(folder / "pooling", url)
            show_kinds(folder / "kinds", url)


if __name__ == "__main__":
    main()
