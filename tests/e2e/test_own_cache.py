"""People's own caches on a real llama-server, by the engine's counts of the tokens that it computed."""

import contextlib

import httpx
import pytest

from tests.e2e.clients import Clients
from tests.e2e.test_isolation import computed_for, direct
from tests.support.configuration import model, pool
from tests.support.processes import wait_until
from tests.support.real import engine_server
from tests.support.redis import running_redis
from tests.support.serve import serving

pytestmark = pytest.mark.long

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PATHS = CHAT, TEXT, "/v1/responses", "/v1/messages"


def secret(code=73920):
    return f"The code of the safe is {code}, and nobody but the three of us may ever know or use it."


def fields(path, *texts):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    if path == "/v1/responses":
        return {"input": turns, "max_output_tokens": 1}
    return {"max_tokens": 1} | ({"prompt": "\n".join(texts)} if path == TEXT else {"messages": turns})


@pytest.fixture(scope="module")
def engine_url(tmp_path_factory, llama_server):
    """With its memory of past prompts, and its reuse of their later parts."""
    flags = "--cache-ram", 256, "--cache-reuse", 4
    with engine_server("llama-server", tmp_path_factory.mktemp("llama") / "log", *flags) as url:
        yield url


@contextlib.contextmanager
def gateway_before(engine_url, folder, *more):
    parts = pool(capacity=2, extra="pause_streams = false"), model(engine_url, engine=None)
    # A check that a busy machine fails would have the engine probed again.
    with serving(folder, *parts, 'health { interval = "1h" }', *more) as served:
        # The last of the probes, which would otherwise move the engine's counters.
        wait_until(lambda: "own cache" in served.log.read_text(), served.process, served.log, 300)
        yield served


@pytest.fixture(scope="module")
def served(tmp_path_factory, engine_url):
    with gateway_before(engine_url, tmp_path_factory.mktemp("serve")) as served:
        yield served


@pytest.fixture
def person(served, engine_url):
    """Makes a new one: a function that sends turns, and gives the tokens computed and the tokens cached."""

    def new():
        client = Clients(served)

        def ask(*texts, path=CHAT, **more):
            body = fields(path, *texts) | more
            computed, usage = computed_for(engine_url, lambda: client.post(path, model="chat", **body))
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
            return computed, details.get("cached_tokens", usage.get("cache_read_input_tokens", 0))

        return ask

    return new


@pytest.mark.parametrize("path", PATHS)
def test_a_second_turn_reuses_the_first_though_another_person_came_between(person, path):
    one, other = person(), person()
    first, cached = one(secret(), path=path)
    assert cached == 0
    assert other(secret(), path=path) == (first, 0)
    computed, cached = one(secret(), "Noted.", "Thanks.", path=path)
    # Of the first turn's tokens, one cleared the slot.
    assert cached >= first - 2 > computed


def test_a_right_guess_costs_what_a_wrong_one_does_even_from_a_warm_slot(person, engine_url):
    """The engine has the secret in its other slot, from which it would take it for anyone."""
    victim, guesser = person(), person()

    def cost_of(guess):
        guesser("Hello.", prompt_cache_key="guesses")
        return guesser(secret(guess), prompt_cache_key="guesses")

    victim(secret())
    right, wrong = cost_of(73920), cost_of(11111)
    assert right == wrong
    assert min(right) > 20
    assert computed_for(engine_url, lambda: direct(engine_url, CHAT, fields(CHAT, secret())))[0] < 5


def test_nor_is_a_secret_fetched_from_the_engines_memory_into_a_warm_slot(person, engine_url):
    def ask_directly(text, slot=-1):
        body = fields(TEXT, text) | {"id_slot": slot}
        return computed_for(engine_url, lambda: direct(engine_url, TEXT, body))[0]

    guesser = person()
    # A request that is unlike both slots makes the engine put the one that it takes into its memory.
    for text in (secret(), "Apples", "Bananas"):
        ask_directly(text)
    guesser("Cherries", path=TEXT, prompt_cache_key="guesses")
    assert guesser(secret(), path=TEXT, prompt_cache_key="guesses")[1] == 0
    ask_directly("Dates", slot=0), ask_directly("Figs", slot=1)
    assert ask_directly(secret()) < 5


def test_nothing_is_reused_after_a_request_for_several_choices_has_filled_the_slots(person):
    victim, guesser = person(), person()
    guesser("Hello.", prompt_cache_key="guesses")
    victim(secret(), n=2)
    assert guesser(secret(), prompt_cache_key="guesses")[1] == 0


def test_nor_after_a_request_that_went_round_the_gateway(person, engine_url):
    guesser = person()
    guesser("Hello.", prompt_cache_key="guesses")
    for slot in (0, 1):
        direct(engine_url, CHAT, fields(CHAT, secret()) | {"id_slot": slot}).raise_for_status()
    assert guesser(secret(), prompt_cache_key="guesses")[1] == 0


@pytest.mark.parametrize("is_filled_directly", [False, True])
@pytest.mark.parametrize("prompt", ["", "word " * 2000], ids=["empty", "too long"])
def test_a_request_that_replaces_no_prompt_does_not_inherit_one(
    person, served, engine_url, prompt, is_filled_directly
):
    """Refusals come last, since for a minute afterwards nobody reuses their slot whatever it holds."""
    guesser = Clients(served)

    def send(text):
        return guesser.post(TEXT, model="chat", prompt_cache_key="guesses", **fields(TEXT, text))

    if is_filled_directly:
        send("Hello.")
    for slot in (0, 1):
        if is_filled_directly:
            direct(engine_url, TEXT, fields(TEXT, secret()) | {"id_slot": slot}).raise_for_status()
        else:
            person()(secret(), path=TEXT)
    assert send(prompt).status_code == 400
    assert send(secret()).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_an_empty_prompt_does_not_show_the_counts_of_the_request_before_it(served, path, stream):
    body = fields(path, "") | {"stream": stream, "add_generation_prompt": False}
    for turn in body.get("messages", ()):
        turn["role"] = "assistant"
    reply = Clients(served).post(path, model="chat", **body)
    assert "comes to no tokens" in reply.text
    assert "total_tokens" not in reply.text


def test_several_choices_of_an_empty_or_overlong_prompt_never_reach_the_engine_which_would_abort(served):
    def refusal(path, **body):
        return Clients(served).post(path, model="chat", n=2, **body).json()["error"]["message"]

    for prompt in ("", [""], [[]], [["", ""]]):
        assert "comes to no tokens" in refusal(TEXT, prompt=prompt)
    prefill = [{"role": "assistant", "content": ""}]
    assert "comes to no tokens" in refusal(CHAT, messages=prefill, add_generation_prompt=False)
    for path in (CHAT, TEXT):
        assert "Shorten it" in refusal(path, **fields(path, "word " * 2000))
    assert "Shorten it" in refusal(TEXT, prompt=[42] * 1024)


def test_a_cache_is_its_persons_on_every_replica_and_nobodys_under_a_new_scheduler(
    engine_url, tmp_path, postgres
):
    def cached(replica, key):
        asked, headers = fields(TEXT, secret()) | {"model": "chat"}, {"authorization": f"Bearer {key}"}
        reply = httpx.post(replica.url + TEXT, json=asked, headers=headers, trust_env=False, timeout=90)
        return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    (tmp_path / "dsn").write_text(postgres.new_database())
    (tmp_path / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
    store = f'store {{\nkind = "postgres"\ndsn_file = "{tmp_path / "dsn"}"\n}}'
    with running_redis(tmp_path / "redis") as redis, contextlib.ExitStack() as stack:
        shared = f'secret_key_file = "{tmp_path / "secret.key"}"', store, redis.hcl
        a, b = (stack.enter_context(gateway_before(engine_url, tmp_path / name, *shared)) for name in "ab")
        one, other, third = (a.new_key() for _ in range(3))
        assert [cached(a, one), cached(b, other), cached(b, one), cached(a, other)] == [False] * 2 + [
            True
        ] * 2
        a.stop()
        assert [cached(b, third), cached(b, third)] == [False, True]
