"""Compares the answers that are gathered from the streams of vLLM's own server with its plain ones."""

import os
import tempfile
from pathlib import Path

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from tests.benchmarks.vllm_clients import START_SECONDS  # noqa: E402
from tests.proxy.endpoints.gathered import CHAT, COMPLETIONS, RESPONSES, answers_both_ways, say  # noqa: E402
from tests.support.real import SCRIPTS, engine_server, thinking_tokenizer  # noqa: E402

OPTIONS = ["--reasoning-parser", "qwen3", "--chat-template", SCRIPTS / "tools-and-thinking.jinja"]
THOUGHTFUL = "<say><think>Let me see.<~think> It is é 😀.</say>"
CASES = [
    (CHAT, say(THOUGHTFUL)),
    (CHAT, say(THOUGHTFUL, n=2, temperature=1, logprobs=True, top_logprobs=1)),
    (CHAT, say("<say><think>Only a thought.<~think></say>")),
    (COMPLETIONS, {"prompt": ["a", "b c"], "n": 2, "temperature": 1, "logprobs": 1}),
    (COMPLETIONS, {"prompt": "a", "stop": "scr"}),
    (RESPONSES, {"input": THOUGHTFUL, "instructions": "Be brief."}),
]


def main():
    os.environ["SCRIPTED_DICTATION"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = [*OPTIONS, "--tokenizer", thinking_tokenizer(folder / "tokenizer")]
        with engine_server("vllm-server", folder / "log", *options, timeout=START_SECONDS) as url:
            pairs = answers_both_ways(folder, url, "vllm", CASES)
    different = [f"plain:    {plain}\ngathered: {gathered}" for plain, gathered in pairs if plain != gathered]
    assert not different, "\n".join(different)
    print(f"All {len(pairs)} gathered answers are the plain ones")


if __name__ == "__main__":
    main()
