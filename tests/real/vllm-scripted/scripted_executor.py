"""Replaces only the forward pass: each step sleeps, then emits the next word of a fixed text.

vLLM's HTTP server, tokenizer, scheduler, KV block accounting, prefix cache and metrics are untouched.
"""

import os
import time
from concurrent.futures import Future

import torch
from transformers import AutoTokenizer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

STEP_SECONDS = float(os.environ.get("SCRIPTED_STEP_SECONDS", "0.02"))


class ScriptedExecutor(Executor):
    def _init_executor(self):
        tokenizer = AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.script = [*tokenizer.encode("Hello from a scripted model."), tokenizer.eos_token_id]
        self.requests = {}  # id -> [tokens known, tokens generated, is pooling]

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
            self.requests.pop(request_id, None)
        cached = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=False))
        for new in scheduler_output.scheduled_new_reqs:  # includes requests resumed after preemption
            known = len(new.prefill_token_ids)
            self.requests[new.req_id] = [
                known,
                known - len(new.prompt_token_ids),
                new.pooling_params is not None,
            ]
            computed[new.req_id] = new.num_computed_tokens
        sampled, pooled = [], []
        for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            state = self.requests[request_id]
            ready = computed[request_id] + scheduled >= state[0]
            pooled.append(torch.full((4,), 0.5) if ready and state[2] else None)
            sampled.append([self.script[state[1] % len(self.script)]] if ready and not state[2] else [])
            if ready:
                state[0] += 1
                state[1] += 1
        if sampled:
            time.sleep(STEP_SECONDS)
        output = ModelRunnerOutput(
            req_ids=list(scheduler_output.num_scheduled_tokens),
            sampled_token_ids=sampled,
            pooler_output=pooled,
        )
        if not non_block:
            return output
        future = Future()
        future.set_result(output)
        return future

    def check_health(self):
        pass
