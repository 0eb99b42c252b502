"""The official SDKs against vLLM's own server, which is too large and slow to start for the test suite."""

import tempfile
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.clients import GENERATIONS, QUESTION, Clients, check_ledger, responses, tokenizer
from tests.support.configuration import model, pool
from tests.support.real import engine_server
from tests.support.serve import serving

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


def show_isolation(folder, url):
    print("Prefix-cache hits by vLLM's counter: a first team, another organisation, a second team")
    with serving(folder, pool(), model(url)) as served:
        teams = [Clients(served, team) for team in ("nlp", "chem", "vision")]
        for call in GENERATIONS:
            prompt = [
                {"role": "system", "content": f"{call.__name__}: " + "a secret prefix " * 30},
                *QUESTION,
            ]
            hits = []
            for clients in teams:
                before = cache_hits(url)
                call(clients, prompt)
                hits.append(cache_hits(url) - before)
            print(f"  {call.__name__:20}{hits}")
            assert hits[0] == hits[1] == 0 < hits[2]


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
        counts = check_ledger(served, [call(path, **body) for path, body in bodies.items()])
    print("Prompt tokens, equal in the answer and the ledger")
    for path, (prompt, _, _) in zip(bodies, counts, strict=True):
        print(f"  {path:20}{prompt}")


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


if __name__ == "__main__":
    main()
