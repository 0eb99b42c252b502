"""Real engines with a reasoning model's template, and requests that they answer in a known way."""

import contextlib
import os
from dataclasses import dataclass

import psutil

from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import SCRIPTS, thinking_tokenizer
from tests.support.simulated import dictate, say, words

START_SECONDS = 900
TEMPLATE = SCRIPTS / "thinking.jinja"
THOUGHT = "They want 一个 example so I will write it 🙂 now."
TEXT = (
    "Café 🙂 costs 12 €, 你好 world.\n\n    if a < b:\n        vector<function<void()>> items;\nThat is all."
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]


@dataclass
class RealEngine:
    kind: str
    url: str
    process: object = None

    def kill(self):
        for process in [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(True)]:
            process.kill()

    def long_chat(self, tokens):
        """An answer that runs to its limit."""
        if self.kind == "vllm":
            return {"messages": say(f"A short thought</think>{words(tokens // 2)}"), "max_tokens": tokens}
        question = {"role": "user", "content": "Tell me a long story."}
        return {"messages": [question], "max_tokens": tokens, "logit_bias": {"2": -100}}

    def long_text(self, tokens):
        prompt = dictate(words(tokens // 2)) if self.kind == "vllm" else "Count.\n1, 2, 3, 4, 5, 6,"
        return {"prompt": prompt, "max_tokens": tokens}

    def hard_answers(self):
        """By name. vLLM's scripted model is told what to say, and llama.cpp's real one copies an example."""
        if self.kind == "vllm":
            function = "<function=look>\n<parameter=city>\nParis\n</parameter>\n</function>"
            call = f"<tool_call>\n{function}\n</tool_call>"
            said = f"{THOUGHT}</think>{TEXT}"
            chat, tool, prompt = say(said), say(said + call), dictate(TEXT)
        else:
            go = {"role": "user", "content": "Go."}
            said = {"role": "assistant", "reasoning_content": THOUGHT, "content": TEXT}
            call = {
                "id": "a",
                "type": "function",
                "function": {"name": "look", "arguments": '{"city":"Paris"}'},
            }
            chat, tool = [go, said] * 2 + [go], [go, said | {"tool_calls": [call]}] * 2 + [go]
            prompt = f"{TEXT}\n{TEXT}\nCaf"
        return {
            "reasoning": {"messages": chat, "max_tokens": 120},
            "reasoning and a tool call": {"messages": tool, "tools": TOOLS, "max_tokens": 120},
            "text completion": {"prompt": prompt, "max_tokens": 36},
        }


@contextlib.contextmanager
def real_engines(kind, folder, count=1, parsers=("qwen3", "qwen3_coder")):
    """Each has two slots. `parsers` are vLLM's, for reasoning and then for tools."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "vllm":
        command = [SCRIPTS / "vllm-server", "--chat-template", TEMPLATE, "--max-model-len", 2048]
        command += ["--tokenizer", thinking_tokenizer(folder / "tokenizer"), "--reasoning-parser", parsers[0]]
        command += ["--enable-auto-tool-choice", "--tool-call-parser", parsers[1]] if parsers[1:] else []
    else:
        command = [SCRIPTS / "llama-server", "--jinja", "--chat-template-file", TEMPLATE]
    with contextlib.ExitStack() as stack:
        engines, log = [], folder / "engines.log"
        for port in [free_port() for _ in range(count)]:
            started = running([*command, "--port", port], log, env=os.environ | {"SCRIPTED_ANSWERS": "1"})
            engines.append(RealEngine(kind, f"http://127.0.0.1:{port}", stack.enter_context(started)))
        for engine in engines:
            wait_until(lambda url=engine.url: answers(f"{url}/health"), engine.process, log, START_SECONDS)
        yield engines
