"""Real clients, set up as the console tells them to be: each once against the engine, and once through us.

Both runs must give the same result from as many tokens, and the ledger must equal the engine's own counters.
`make bench-clients ARGS=Codex` runs only that client.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from llmflow.console.ui.client_settings import CLIENTS, Target
from tests.support.configuration import ENGINE_KEY, model, pool
from tests.support.processes import free_port
from tests.support.real import INSTALLED, engine_server
from tests.support.serve import serving

PROGRAMS = Path(__file__).parent / "client_programs"
PYTHON_BIN, NODE_MODULES = INSTALLED / "clients/python/bin", INSTALLED / "clients/node/node_modules"
START_SECONDS = RUN_SECONDS = 600
# The same on the gateway as on the engine, since agents put the model's name in their prompts.
MODEL = "smollm2"
CONTEXT = 60_000
VLLM_SETTINGS = {
    "SCRIPTED_DICTATION": "1",
    "SCRIPTED_STEP_SECONDS": "0.002",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
}
VLLM_ARGUMENTS = [
    *("--max-model-len", CONTEXT, "--chat-template", PROGRAMS / "template.jinja"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-tokenizer-info-endpoint"),
]
# Quicker than the tokens, so that every client has to pass over heartbeats.
HEARTBEATS = 'limits { heartbeat = "1ms" }'
GREETING, WEATHER, NOTE = "Hello from a scripted model.", "Sunny in Paris.", "The kettle is on."
OFFLINE = {
    **dict.fromkeys(["DO_NOT_TRACK", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"], "1"),
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    "LANGSMITH_TRACING": "false",
}
CODEX_OFFLINE = "-c check_for_update_on_startup=false -c analytics.enabled=false -c features.plugins=false"


def calling(tool, **arguments):
    """A prompt that has the scripted model call this tool, and greet once it has the result."""
    return f"<say><tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call></say>"


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Run:
    """One run of one client, in a home of its own, with no way out but loopback."""

    def __init__(self, home, target, is_direct):
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(PROGRAMS, home)
        (home / "note.txt").write_text(NOTE)
        (home / "node_modules").symlink_to(NODE_MODULES)
        self.home, self.target, self.is_direct = home, target, is_direct

    def settings(self, client):
        return CLIENTS[client](self.target)

    def shell(self, script, prompt=""):
        # No install script is run, so Claude Code is found in the package that holds its binary.
        path = [PYTHON_BIN, *NODE_MODULES.glob("@anthropic-ai/claude-code-*"), NODE_MODULES / ".bin"]
        variables = {
            "PATH": os.pathsep.join([*map(str, path), os.environ["PATH"]]),
            "HOME": str(self.home),
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://127.0.0.1:{free_port()}"),
            "NO_PROXY": "127.0.0.1",
            "ADDRESS": self.target.address,
            "KEY": self.target.secret,
            "MODEL": self.target.model,
            "PROMPT": prompt or calling("weather", city="Paris"),
        }
        done = subprocess.run(
            ["bash", "-ec", script],
            env=OFFLINE | variables,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=RUN_SECONDS,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done.stdout

    def program(self, interpreter, name, *parts):
        (self.home / name).write_text("\n".join(parts))
        return self.shell(f"{interpreter} {name}").splitlines()


def curl(run):
    return [json.loads(run.shell(run.settings("curl")))["choices"][0]["message"]["content"]]


def openai_sdk(run):
    return run.program("python", "main.py", run.settings("Python"))


def claude_code(run):
    command = f'{run.settings("Claude Code")} -p "$PROMPT" --output-format stream-json --verbose'
    events = json_lines(run.shell(command, calling("Read", file_path=str(run.home / "note.txt"))))
    results = [event["message"]["content"][0]["content"] for event in events if event["type"] == "user"]
    return [*results, events[-1]["result"]]


def codex(run):
    command = f'{run.settings("Codex")} {CODEX_OFFLINE} exec --skip-git-repo-check --json "$PROMPT"'
    events = json_lines(run.shell(command, calling("exec_command", cmd="cat note.txt")))
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item.get("aggregated_output") or item["text"] for item in items if item["type"] != "error"]


def lm_eval(run, tasks="choose,write"):
    command = run.settings("lm-eval").replace("gsm8k", tasks)
    if run.is_direct:
        command = command.replace(f"/models/{run.target.model}", "")
    run.shell(f"{command} --include_path tasks --log_samples --output_path results")
    samples = sorted(run.home.glob("results/*/samples_*.jsonl"))
    return [str(sample["resps"]) for file in samples for sample in json_lines(file.read_text())]


def inspect_ai(run):
    run.shell(f"{run.settings('inspect-ai')} --log-format json --log-dir logs --display none")
    log = json.loads(next(run.home.glob("logs/*greeting*.json")).read_text())
    messages = [message for sample in log["samples"] for message in sample["messages"]]
    return [log["status"], *(str(message["content"]) for message in messages if message["role"] != "user")]


def langchain(run):
    return run.program("python", "main.py", run.settings("LangChain"), "import langchain_calls")


def llama_index(run):
    calls = "import llama_index_calls\nllama_index_calls.run(llm)"
    return run.program("python", "main.py", run.settings("LlamaIndex"), calls)


def vercel(run):
    calls = 'await (await import("./vercel_calls.mjs")).run(model);'
    return run.program("node", "main.mjs", run.settings("Vercel AI SDK"), calls)


def embeddings(run):
    return run.program("python", "main.py", "import embedding_calls")


@dataclass
class Case:
    run: Callable
    # What its result must hold, so that two like failures do not pass as agreement.
    expected: tuple[str, ...]
    # How far its prompt tokens may differ from one run to the next.
    varies_by: int = 0


ON_VLLM = {
    "curl": Case(curl, (GREETING,)),
    "Python": Case(openai_sdk, (GREETING,)),
    "Claude Code": Case(claude_code, (NOTE, GREETING)),
    # It tells the model how long a command took, under a random ID.
    "Codex": Case(codex, (NOTE, GREETING), varies_by=10),
    "lm-eval": Case(lm_eval, ("True", GREETING)),
    "inspect-ai": Case(inspect_ai, ("success", WEATHER, GREETING)),
    "LangChain": Case(langchain, (WEATHER, GREETING)),
    "LlamaIndex": Case(llama_index, (WEATHER, GREETING)),
    "Vercel AI SDK": Case(vercel, (WEATHER, GREETING)),
}


def engine_counts(url):
    """The prompt, completion and cached tokens that vLLM has counted."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    values = {sample.name: int(sample.value) for family in families for sample in family.samples}
    return [
        values[f"vllm:{name}_total"]
        for name in ("prompt_tokens", "generation_tokens", "prompt_tokens_cached")
    ]


def counted(url, case, run):
    before, result = engine_counts(url), case.run(run)
    assert all(text in str(result) for text in case.expected), result
    return result, [after - earlier for after, earlier in zip(engine_counts(url), before, strict=True)]


def through(served, target):
    created = served.admin("POST", "keys", {"team": "nlp"}).raise_for_status().json()
    return created["id"], replace(target, address=served.url, secret=created["key"])


def ledger_of(served):
    """By key: prompt, completion and cached tokens, and the requests whose cost is an estimate."""
    assert served.stop() == 0
    columns = ("prompt_tokens", "completion_tokens", "cached_tokens", "estimated_requests")
    return {row["key"]: [int(row[column]) for column in columns] for row in served.export("key")}


def on_vllm(folder, url, names):
    direct = Target(address=url, secret=ENGINE_KEY, model=MODEL, context_length=CONTEXT)
    counts = {}
    print("Prompt, completion and cached tokens by vLLM's counters: direct, and through the gateway")
    with serving(folder / "gateway", HEARTBEATS, pool(), model(url, name=MODEL)) as served:
        # Messages waits for the gateway's probes, which would otherwise move the counters.
        asked = {"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
        headers = {"x-api-key": served.new_key()}
        httpx.post(f"{served.url}/v1/messages", json=asked, headers=headers, trust_env=False, timeout=60)
        for name in names:
            key, target = through(served, direct)
            wanted, direct_counts = counted(url, ON_VLLM[name], Run(folder / "home", direct, True))
            result, counts[key] = counted(url, ON_VLLM[name], Run(folder / "home", target, False))
            print(f"  {name:15}{direct_counts!s:22}{counts[key]!s:22}{result}", flush=True)
            assert (result, counts[key][1]) == (wanted, direct_counts[1]), wanted
            assert abs(counts[key][0] - direct_counts[0]) <= ON_VLLM[name].varies_by
        ledger = ledger_of(served)
    assert [ledger[key] for key in counts] == [[*tokens, 0] for tokens in counts.values()], (ledger, counts)
    print("The results and the tokens agree, and the ledger equals vLLM's counters")


def on_llama(folder, url):
    direct = Target(address=url, secret=ENGINE_KEY, model=MODEL)
    with serving(folder / "gateway", pool(), model(url, name=MODEL, engine="llamacpp")) as served:
        key, target = through(served, direct)
        vectors = embeddings(Run(folder / "home", target, False))
        assert vectors == embeddings(Run(folder / "home", direct, True))
        # llama-server has no /tokenizer_info, so there is no direct run to compare this with.
        written = lm_eval(Run(folder / "home", through(served, direct)[1], False), "write")
        assert "Paris" in written[0], written
        headers = {"authorization": f"Bearer {ENGINE_KEY}"}
        tokenized = [
            httpx.post(f"{url}/tokenize", json={"content": text}, headers=headers, trust_env=False).json()
            for text in ("Paris is in France.", "Rome.")
        ]
        assert ledger_of(served)[key] == [sum(len(answer["tokens"]) for answer in tokenized), 0, 0, 0]
    print(f"On llama-server, the embeddings are equal and billed by their tokens: {vectors}")
    print(f"and lm-eval gets {written}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", help=f"of {', '.join(ON_VLLM)}; without any, all")
    chosen = parser.parse_args().clients
    subprocess.run([PROGRAMS / "install"], check=True)
    os.environ.update(VLLM_SETTINGS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with engine_server("vllm-server", folder / "log", *VLLM_ARGUMENTS, timeout=START_SECONDS) as url:
            on_vllm(folder / "vllm", url, chosen or ON_VLLM)
        if not chosen:
            with engine_server("llama-server", folder / "log", timeout=START_SECONDS) as url:
                on_llama(folder / "llama", url)


if __name__ == "__main__":
    main()
