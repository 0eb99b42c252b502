"""How each engine reads a request's history, and writes its answer. tests/captures/ has the real ones."""

import itertools

from tests.support.simulated.scripts import END_THINK, THINK, ids_of, render, tokenize, tokens_of

_numbers = itertools.count(1)


class Format:
    """For one request. `history` is all the tokens before the first that it generates."""

    def __init__(self, body):
        self.body, self.is_chat = body, "messages" in body
        self.options = body.get("stream_options") or {}
        self.history = self.read_history()
        number = next(_numbers)
        self._head = {"id": f"chatcmpl-{number}", "created": 1_800_000_000 + number, "model": "smollm2"}

    def chunk(self, *choices, **fields):
        kind = "chat.completion.chunk" if self.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": list(choices)} | fields

    def choice(self, delta, finish=None):
        text = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
        return {"index": 0, **text, "finish_reason": finish}

    def usage(self, generated):
        prompt = len(self.history)
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": 0}}

    def plain(self, deltas, finish):
        message, calls = {"role": "assistant", "content": ""}, {}
        for field, part in (item for delta in deltas for item in delta.items()):
            if field != "tool_calls":
                message[field] = message.get(field, "") + part
            elif "id" in (call := part[0]):
                function = call["function"] | {"arguments": ""}
                calls[call["index"]] = {"id": call["id"], "type": "function", "function": function}
            else:
                calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        message |= {"tool_calls": list(calls.values())} if calls else {}
        text = {"message": message} if self.is_chat else {"text": message["content"]}
        kind = "chat.completion" if self.is_chat else "text_completion"
        choice = {"index": 0, **text, "finish_reason": finish}
        return self.chunk(choice, object=kind, usage=self.usage(len(deltas)))


class Vllm(Format):
    reasoning_field = "reasoning"

    def read_history(self):
        if not self.is_chat:
            prompt = self.body["prompt"]
            return tokenize(prompt) if isinstance(prompt, str) else tokens_of(prompt)
        ids = (self.body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        return tokens_of(ids) if ids else tokenize(render(self.body["messages"]))

    def events(self, token, delta, generated, finish):
        def ids(tokens):
            return ids_of(tokens) if self.body.get("return_token_ids") else None

        def counts(number):
            return {"usage": self.usage(number)} if self.options.get("continuous_usage_stats") else {}

        prompt = {"prompt_token_ids": ids(self.history) if generated == 1 else None}
        if self.is_chat and generated == 1:
            role = self.choice({"role": "assistant", "content": ""})
            yield self.chunk(role, **counts(0), **prompt, prompt_text=None)
        choice = self.choice(delta, finish) | {"logprobs": None, "token_ids": ids([token])}
        if delta or finish or self.body.get("return_token_ids"):
            choice |= {} if self.is_chat else prompt
            yield self.chunk(choice, **counts(generated), kv_transfer_params=None)
        if finish and self.options.get("include_usage"):
            yield self.chunk(usage=self.usage(generated))


class LlamaCpp(Format):
    reasoning_field = "reasoning_content"

    def read_history(self):
        if not self.is_chat:
            return tokenize(self.body["prompt"])
        *earlier, last = self.body["messages"]
        if not (part := self.body.get("continue_final_message")):
            return tokenize(render(self.body["messages"]))
        if self.body.get("add_generation_prompt", True):
            raise ValueError("Cannot set both add_generation_prompt and continue_final_message to true.")
        thought = (last.get("reasoning_content") or "").encode()
        said = THINK + thought if thought else b""
        if part != "reasoning_content":
            said += END_THINK * bool(thought) + last["content"].encode()
        return tokenize(render(earlier) + said)

    def events(self, token, delta, generated, finish):
        timings = {"timings": {"cache_n": 0, "prompt_n": len(self.history), "predicted_n": generated}}
        deltas = [{"role": "assistant", "content": None}] * (self.is_chat and generated == 1)
        deltas += [delta] if delta else []
        for number, each in enumerate(deltas, start=1):
            is_timed = self.body.get("timings_per_token") and number == len(deltas)
            yield self.chunk(self.choice(each), **(timings if is_timed else {}))
        if finish and not self.is_chat:
            yield self.chunk(self.choice({}, finish), usage=self.usage(generated), **timings)
        elif finish and self.options.get("include_usage"):
            yield self.chunk(self.choice({}, finish))
            yield self.chunk(usage=self.usage(generated), **timings)
        elif finish:
            yield self.chunk(self.choice({}, finish), **timings)


FORMATS = {"vllm": Vllm, "llamacpp": LlamaCpp}
