"""Replaces only the forward pass: each step sleeps, then emits the next word of a fixed text.

vLLM's HTTP server, tokenizer, scheduler, KV block accounting, prefix cache and metrics are untouched.
With SCRIPTED_DICTATION=1, a chat that holds <say>TEXT</say> is answered once with TEXT, such as a tool call.

With SCRIPTED_ANSWERS=1 the answer follows the tokens so far, so that a wrong resume shows. It is the
percent-decoded text between {{ and }} in the prompt, or else a count, and it goes on from the longest
start of that text with which the tokens end. A token with a `logit_bias` of 100 is repeated instead.
"""

import os
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from urllib.parse import unquote

import torch
from transformers import AutoTokenizer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput

STEP_SECONDS = float(os.environ.get("SCRIPTED_STEP_SECONDS", "0.02"))
TAKES_DICTATION = bool(os.environ.get("SCRIPTED_DICTATION"))
FOLLOWS_HISTORY = bool(os.environ.get("SCRIPTED_ANSWERS"))
TEXT = "Hello from a scripted model."
THOUGHT = "They want me to count so I will do that in order</think>"
COUNT = "one two three four five six seven eight nine ten eleven twelve"


@dataclass
class Sequence:
    prompt: list[int]
    script: list[int]
    known: int
    is_pooling: bool
    wants_logprobs: bool
    wants_prompt_logprobs: bool

    def next_token(self):
        self.known += 1
        return self.script[(self.known - 1 - len(self.prompt)) % len(self.script)]


def logprobs_of(tokens):
    """Each token is the likeliest at its place, with a figure made from its ID."""
    ids = torch.tensor(tokens, dtype=torch.int32).reshape(-1, 1).repeat(1, 2)
    return LogprobsTensors(ids, -(ids % 16 + 1) / 8, torch.ones(len(tokens), dtype=torch.int32))


class ScriptedExecutor(Executor):
    def _init_executor(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.sequences = {}

    def script_for(self, prompt):
        text = TEXT
        if TAKES_DICTATION and (
            said := re.search("<say>(.*?)</say>(.*)", self.tokenizer.decode(prompt), re.S)
        ):
            text = said[1] if said[2].count("<|im_start|>assistant") == 1 else TEXT
            # A closing tag can be dictated as <~think>, which keeps the tag itself out of the prompt.
            text = text.replace("<~", "</")
        return [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]

    def rest_of_answer(self, prompt):
        text = self.tokenizer.decode(prompt)
        if asked := re.findall(r"\{\{(.*?)\}\}", text):
            answer = unquote(asked[-1])
        else:
            answer = THOUGHT * ("assistant\n<think>" in text) + COUNT
        script = [*self.tokenizer.encode(answer), self.tokenizer.eos_token_id]
        place = next((size for size in range(len(script) - 1, 0, -1) if prompt[-size:] == script[:size]), 0)
        return script[place:]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        spec = AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.float16
        )
        pooling = self.model_config.runner_type == "pooling"
        answers = {
            "get_kv_cache_layer_configs": [{"layers.0": FullAttentionManager.layer_config(spec)}],
            "get_supported_kv_cache_layouts": [["LBNHC"]],
            "determine_available_memory": [4096 * spec.page_size_bytes],
            "get_supported_tasks": [("embed",) if pooling else ("generate",)],
            "compile_or_warm_up_model": [],
        }
        return answers.get(method, [None])

    def execute_model(self, scheduler_output, non_block=False):
        for request_id in scheduler_output.finished_req_ids:
            self.sequences.pop(request_id, None)
        cached = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=False))
        for new in scheduler_output.scheduled_new_reqs:  # includes requests resumed after preemption
            biases = getattr(new.sampling_params, "logit_bias", None) or {}
            forced = [token for token, bias in biases.items() if FOLLOWS_HISTORY and bias >= 100]
            self.sequences[new.req_id] = Sequence(
                prompt=new.prompt_token_ids,
                script=forced
                or (self.rest_of_answer if FOLLOWS_HISTORY else self.script_for)(new.prompt_token_ids),
                known=len(new.prefill_token_ids),
                is_pooling=new.pooling_params is not None,
                wants_logprobs=getattr(new.sampling_params, "logprobs", None) is not None,
                wants_prompt_logprobs=getattr(new.sampling_params, "prompt_logprobs", None) is not None,
            )
            computed[new.req_id] = new.num_computed_tokens
        sampled, pooled, prompt_logprobs = [], [], {}
        for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            sequence = self.sequences[request_id]
            ready = computed[request_id] + scheduled >= sequence.known
            if ready and sequence.wants_prompt_logprobs and sequence.known == len(sequence.prompt):
                prompt_logprobs[request_id] = logprobs_of(sequence.prompt[1:])
            pooled.append(torch.full((4,), 0.5) if ready and sequence.is_pooling else None)
            sampled.append([sequence.next_token()] if ready and not sequence.is_pooling else [])
        if sampled:
            time.sleep(STEP_SECONDS)
        output = ModelRunnerOutput(
            req_ids=list(scheduler_output.num_scheduled_tokens),
            sampled_token_ids=sampled,
            pooler_output=pooled,
            prompt_logprobs_dict=prompt_logprobs,
        )
        if any(sequence.wants_logprobs for sequence in self.sequences.values()):
            output.logprobs = logprobs_of([tokens[0] if tokens else 0 for tokens in sampled]).tolists()
        if not non_block:
            return output
        future = Future()
        future.set_result(output)
        return future

    def check_health(self):
        pass
