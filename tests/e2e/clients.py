"""What the official SDKs must be able to do through `serve`, whichever real engine is behind it."""

import anthropic
import httpx
import openai

QUESTION = [{"role": "user", "content": "Which city is the capital of France? Answer in a sentence."}]


class Clients:
    """Both SDKs on a new key, so that the ledger has a row for just their calls."""

    def __init__(self, served, team="nlp"):
        created = served.admin("POST", "keys", {"team": team}).raise_for_status().json()
        self.id, self._key, self._url = created["id"], created["key"], served.url
        self.openai = openai.OpenAI(base_url=f"{served.url}/v1", api_key=self._key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=served.url, api_key=self._key, max_retries=0)

    def post(self, path, **body):
        headers = {"authorization": f"Bearer {self._key}"}
        return httpx.post(self._url + path, json=body, headers=headers, trust_env=False, timeout=60)


def _response_counts(response):
    assert (response.model, bool(response.output_text)) == ("chat", True)
    usage = response.usage
    return usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens


def _message_counts(message):
    assert (message.model, bool(message.content[0].text)) == ("chat", True)
    usage = message.usage
    cached = usage.cache_read_input_tokens
    return usage.input_tokens + (usage.cache_creation_input_tokens or 0) + cached, usage.output_tokens, cached


def responses(clients, messages=QUESTION):
    return _response_counts(
        clients.openai.responses.create(model="chat", input=messages, max_output_tokens=4)
    )


def streamed_responses(clients, messages=QUESTION):
    *events, last = clients.openai.responses.create(
        model="chat", input=messages, max_output_tokens=4, stream=True
    )
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert (events[0].type, text) == ("response.created", last.response.output_text)
    return _response_counts(last.response)


def messages(clients, messages=QUESTION):
    return _message_counts(clients.anthropic.messages.create(model="chat", messages=messages, max_tokens=4))


def streamed_messages(clients, messages=QUESTION):
    with clients.anthropic.messages.stream(model="chat", messages=messages, max_tokens=4) as stream:
        return _message_counts(stream.get_final_message())


def tokenizer(clients):
    assert clients.anthropic.messages.count_tokens(model="chat", messages=QUESTION).input_tokens > 20
    for spelling in ("prompt", "content"):
        tokenized = clients.post("/tokenize", model="chat", **{spelling: "Hello there"}).json()
        assert tokenized["count"] == len(tokenized["tokens"]) == 2
        text = clients.post("/detokenize", model="chat", tokens=tokenized["tokens"]).json()
        assert text[spelling] == "Hello there"
    return 0, 0, 0


# Each returns the prompt, completion and cached tokens that its SDK was told.
GENERATIONS = [responses, streamed_responses, messages, streamed_messages]


def check_ledger(served, calls):
    """Makes each call on a key of its own, stops the gateway, and returns the counts that both agree on."""
    told = {clients.id: call(clients) for call in calls for clients in [Clients(served)]}
    assert served.stop() == 0
    rows = {row["key"]: row for row in served.export("key")}
    columns = ("prompt_tokens", "completion_tokens", "cached_tokens", "estimated_requests")
    recorded = [tuple(int(rows[key][column]) for column in columns) for key in told]
    assert recorded == [(*counts, 0) for counts in told.values()], (recorded, told)
    return list(told.values())
