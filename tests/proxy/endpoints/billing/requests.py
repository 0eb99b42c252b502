"""Random requests for text, from every field that vLLM 0.35 or llama.cpp reads."""

import json
import random

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
GENERATING = CHAT, TEXT, RESPONSES, MESSAGES
POOLING = EMBEDDINGS, RERANK, SCORE

FLAG, SIZE, WIDTH = [True, False, "true"], [0, 1, 5, "7", 6.0, 300, -1], [1, 2, "2", 2.0]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}}


def _each(names, values):
    return dict.fromkeys(names.split(), values)


# Fields of both engines are sent to either, and to every endpoint of their kind, since clients can do that.
SHARED_FIELDS = {
    **_each("user request_id session_id cache_salt", ["a"]),
    **_each("add_special_tokens add_generation_prompt continue_final_message", FLAG),
    **_each("mm_processor_kwargs media_io_kwargs", [{}]),
    "priority": [-5],
    "truncate_prompt_tokens": [-1, 9],
    "truncation_side": ["left", "right"],
    "chat_template": ["{{ 'word ' * 300 }}"],
    "chat_template_kwargs": [{"enable_thinking": False}, {"note": "7" * 90}, {"padding": "max_length"}],
}
GENERATING_FIELDS = SHARED_FIELDS | {
    **_each("max_tokens max_completion_tokens max_output_tokens n_predict", SIZE),
    **_each("n n_cmpl best_of", WIDTH),
    **_each("top_logprobs prompt_logprobs n_probs min_tokens", [0, 1, 2, 49_152]),
    **_each("repeat_last_n dry_penalty_last_n", [-1, 8, 50_000_000]),
    **_each(
        "stream echo ignore_eos use_beam_search include_reasoning parallel_tool_calls watermarking store "
        "include_stop_str_in_output skip_special_tokens spaces_between_special_tokens return_token_ids "
        "return_tokens_as_token_ids return_weight_versions return_token_offsets return_prompt_text verbose "
        "return_mm_kwargs enable_response_messages timings_per_token cache_prompt return_tokens background "
        "return_progress backend_sampling post_sampling_probs reasoning_control grammar_lazy",
        FLAG,
    ),
    **_each(
        "temperature top_p min_p typical_p frequency_penalty presence_penalty repetition_penalty "
        "length_penalty top_n_sigma xtc_probability xtc_threshold dynatemp_range dynatemp_exponent dry_base "
        "dry_multiplier mirostat_tau mirostat_eta adaptive_target adaptive_decay speculative.p_min "
        "repeat_penalty",
        [0.5, 0.9],
    ),
    **_each(
        "seed top_k min_keep mirostat n_indent n_keep n_discard n_cache_reuse id_slot stream_interval "
        "dry_allowed_length sse_ping_interval t_max_predict_ms max_tool_calls routed_experts_prompt_start "
        "thinking_token_budget thinking_budget_tokens reasoning_budget_tokens speculative.n_max "
        "speculative.n_min",
        [0, 1, 2],
    ),
    **_each("stop stop_sequences bad_words dry_sequence_breakers preserved_tokens", [["."], ["a", "model"]]),
    **_each("reasoning_budget_end_tags response_fields", [["content"]]),
    **_each("stop_token_ids logprob_token_ids allowed_token_ids", [[28, 30]]),
    **_each(
        "suffix prompt_cache_key safety_identifier previous_response_id reasoning_budget_message "
        "prompt_embeds reasoning_budget_start_tag reasoning_budget_end_tag",
        ["a"],
    ),
    **_each("extra_body extra_params vllm_xargs", [{"n": 2, "n_predict": 300, "max_tokens": 300}]),
    **_each("kv_transfer_params ec_transfer_params", [{"prompt_token_ids": [1] * 300}]),
    **_each("metadata prompt_cache_options", [{}]),
    "logprobs": [True, False, 1, 49_152],
    "logit_bias": [{"2": -100}, {"28": 5}],
    "stream_options": [{"include_usage": True}, {"include_usage": False, "continuous_usage_stats": False}],
    "samplers": [["top_k", "temperature"], "kt"],
    "lora": [[]],
    "grammar": ['root ::= "a"+'],
    "grammar_triggers": [[]],
    "json_schema": [SCHEMA],
    "structured_outputs": [{"choice": ["yes", "no"]}],
    "response_format": [{"type": "text"}, {"type": "json_object"}],
    "text": [
        {"format": {"type": "text"}},
        {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    ],
    "output_config": [{"effort": "low"}],
    "repetition_detection": [{"max_pattern_size": 4, "min_pattern_size": 1, "min_count": 2}],
    "documents": [[{"title": "a", "text": "7" * 60}]],
    "reasoning": [{"effort": "low"}],
    "reasoning_effort": ["low", "none"],
    "reasoning_format": ["none", "deepseek"],
    "thinking": [{"type": "disabled"}],
    "include": [[], ["message.output_text.logprobs"]],
    "truncation": ["auto", "disabled"],
    "service_tier": ["auto", "flex"],
    "prompt_cache_retention": ["24h"],
    "mm_payload": ["tensors"],
    "previous_input_messages": [[]],
}
POOLING_FIELDS = SHARED_FIELDS | {
    **_each("use_activation return_documents return_text", FLAG),
    **_each("top_n max_tokens_per_query max_tokens_per_doc embd_normalize", [0, 2, -1]),
    **_each("content texts", [["7" * 90] * 9]),
    "padding": ["max_length", "do_not_pad"],
    "instruction": ["7" * 200],
    "encoding_format": ["float", "base64", "bytes"],
    "embed_dtype": ["float16"],
    "endianness": ["little"],
    "dimensions": [4],
}
# Those that the builders below write.
CONTENT_FIELDS = {
    "model", "messages", "prompt", "input", "system", "instructions", "tools", "tool_choice", "query",
    "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2",
}  # fmt: skip
# One of these goes into most requests, since they decide the bill.
SIZES = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "n", "n_cmpl", "stream"]
# Digits, control characters and rare scripts take a token for each byte.
PIECES = ["word ", "7", "é", "\x01", "𓀀", "語", '"', "\n", "{document}"]


class Requests:
    def __init__(self, seed, longest=12):
        """`longest` bounds the pieces in a text, and the items in a tool's list."""
        self._random, self._longest = random.Random(seed), longest
        self.used = set()

    def make(self, path):
        """The body as compact JSON, without its model."""
        pick = self._random.choice
        fields = GENERATING_FIELDS if path in GENERATING else POOLING_FIELDS
        names = self._random.sample(sorted(fields), pick([0, 1, 2, 4]))
        names += self._random.sample(SIZES, 2) if path in GENERATING else []
        body = {name: pick([*fields[name] * 3, None]) for name in names}
        body |= getattr(self, f"_{path.split('/')[2]}")()
        self.used |= set(body)
        return body

    def _text(self):
        return self._random.choice(PIECES) * self._random.randint(1, self._longest)

    def _texts(self, most=3):
        return [self._text() for _ in range(self._random.randint(1, most))]

    def _numbers(self):
        """A template writes these out at greater length than a client has to."""
        return {"a": [self._random.choice([1, 1e15])] * self._random.randint(1, self._longest)}

    def _turns(self):
        turns = [{"role": role, "content": text} for text in self._texts(2) for role in ("assistant", "user")]
        return turns[1:]

    def _with_tools(self, body, tool, history):
        if self._random.random() < 0.7:
            return body
        field = "input" if "input" in body else "messages"
        return body | {"tools": [tool], "tool_choice": None, field: body[field] + history}

    def _schema(self):
        return {"type": "object", "properties": {"a": {"type": "array", "default": self._numbers()["a"]}}}

    def _chat(self):
        function = {"name": "f", "arguments": compact(self._numbers())}
        history = [
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": self._text()},
        ]
        tool = {"type": "function", "function": {"name": "f", "parameters": self._schema()}}
        return self._with_tools({"messages": self._turns()}, tool, history)

    def _completions(self):
        ids = [7] * self._random.randint(1, self._longest)
        return {"prompt": self._random.choice([self._text(), self._texts(), ids, [ids, ids]])}

    def _responses(self):
        history = [
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": compact(self._numbers())},
            {"type": "function_call_output", "call_id": "1", "output": self._text()},
        ]
        tool = {"type": "function", "name": "f", "parameters": self._schema()}
        return self._with_tools({"input": self._turns(), "instructions": self._text()}, tool, history)

    def _messages(self):
        history = [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": self._numbers()}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": self._text()}],
            },
        ]
        body = {
            "messages": self._turns(),
            "system": self._text(),
            "max_tokens": self._random.choice(SIZE[1:-1]),
        }
        return self._with_tools(body, {"name": "f", "input_schema": self._schema()}, history)

    def _embeddings(self):
        batch = [self._turns(), self._turns()]
        field = self._random.choice(["input", "input", "messages"])
        texts = [self._text(), self._texts(9), self._texts(9)] if field == "input" else []
        return {field: self._random.choice([*texts, self._turns(), batch])}

    def _rerank(self):
        return {"query": self._text(), "documents": self._texts(9)}

    def _score(self):
        names = self._random.choice(["queries documents", "queries items", "text_1 text_2", "data_1 data_2"])
        texts = self._texts(9)
        return dict(
            zip(names.split(), [self._random.choice([self._text(), texts[::-1]]), texts], strict=True)
        )


def compact(value):
    """As short as JSON can be, since a hold goes by the size of the request."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("1000000000000000.0", "1e15")
