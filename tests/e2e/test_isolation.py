"""One person guesses another's prompt on a real llama-server, with a file that does not name the engine."""

import httpx
import pytest

from tests.e2e.clients import Clients
from tests.support.configuration import ENGINE_KEY, model, pool, write_config
from tests.support.processes import wait_until
from tests.support.real import engine_server
from tests.support.serve import manage, serving

pytestmark = pytest.mark.long

SECRET = "The code of the safe in the basement is 73920, and nobody else may know it."
TURNS = [{"role": "user", "content": SECRET}]
ASKED = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 1},
    "/v1/completions": {"prompt": SECRET, "max_tokens": 1},
    "/v1/responses": {"input": TURNS, "max_output_tokens": 1},
    "/v1/messages": {"messages": TURNS, "max_tokens": 1},
}


def unnamed(url, **options):
    return pool(capacity=2), model(url, engine=None, **options)


@pytest.fixture(scope="module")
def engine_url(tmp_path_factory, llama_server):
    """With every cache that llama.cpp has, and the pooling under which embeddings use them too."""
    flags = "--cache-ram", 256, "--cache-reuse", 4, "--pooling", "last"
    with engine_server("llama-server", tmp_path_factory.mktemp("llama") / "log", *flags) as url:
        yield url


@pytest.fixture(scope="module")
def served(tmp_path_factory, engine_url):
    with serving(tmp_path_factory.mktemp("serve"), *unnamed(engine_url)) as served:
        # The gateway's probes, of which this is the last, would otherwise move the engine's counters.
        wait_until(lambda: "resumes completions" in served.log.read_text(), served.process, served.log, 300)
        yield served


@pytest.fixture
def people(served):
    """New for each test, or one would find the secret in their own cache."""
    return Clients(served), Clients(served)


def direct(url, path, body=None):
    headers = {"authorization": f"Bearer {ENGINE_KEY}"}
    return httpx.request(
        "POST" if body else "GET", url + path, json=body, headers=headers, trust_env=False, timeout=60
    )


def counter(url, name):
    lines = direct(url, "/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"llamacpp:{name}"))


def computed_for(url, send):
    """The prompt tokens that the engine itself says it computed, and the answer's usage."""
    before, usage = counter(url, "prompt_tokens_total"), send().raise_for_status().json()["usage"]
    return counter(url, "prompt_tokens_total") - before, usage


@pytest.mark.parametrize("path", ASKED)
def test_a_right_guess_is_computed_whole_and_shows_nothing_cached(people, engine_url, path):
    victim, colleague = people
    first, _ = computed_for(engine_url, lambda: victim.post(path, model="chat", **ASKED[path]))
    guess, usage = computed_for(engine_url, lambda: colleague.post(path, model="chat", **ASKED[path]))
    assert guess == first >= usage.get("prompt_tokens", usage.get("input_tokens")) > 20
    # The control: asked directly, the engine does reuse the prompt.
    assert computed_for(engine_url, lambda: direct(engine_url, path, ASKED[path]))[0] < 5


def test_embeddings_that_would_reuse_anyones_prompt_are_refused_and_doctor_says_why(
    people, engine_url, tmp_path
):
    refused = people[0].post("/v1/embeddings", model="chat", input=SECRET)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported_endpoint")
    done = manage("doctor", "-c", write_config(tmp_path, *unnamed(engine_url)))
    assert (done.returncode, "set shared_cache = true" in done.stdout) == (1, True)


def test_a_grammar_with_a_token_beyond_the_vocabulary_never_reaches_the_engine(people, engine_url):
    def ask(path, token):
        return people[0].post(path, model="chat", grammar=f"root ::= <[{token}]>", **ASKED[path])

    assert [ask(path, 49152).status_code for path in ASKED] == [400] * len(ASKED)
    assert ask("/v1/chat/completions", 49151).json()["choices"][0]["message"]["content"] == "ectable"


def test_nor_does_a_grammar_that_no_token_can_continue(people):
    def ask(**fields):
        return people[0].post("/v1/chat/completions", model="chat", messages=TURNS, max_tokens=3, **fields)

    rules = "<[2]>", '<[0]> "a"', "<|im_end|>", r"[^\x00-\U0010FFFF]", r'"\x00"', r'"\x04"'
    assert [ask(grammar=f"root ::= {rule}").status_code for rule in rules] == [400] * len(rules)
    assert ask(grammar='root ::= "a"', ignore_eos=True).status_code == 400
    assert ask(grammar=r'root ::= <[1]> "\x05"').json()["choices"][0]["message"]["content"] == "\x05"


def test_a_message_continues_its_prefill_and_does_not_repeat_it(people):
    prefill = {"role": "assistant", "content": [{"type": "text", "text": part} for part in ("1, ", "2,")]}
    turns = [{"role": "user", "content": "Count to ten"}, prefill]
    message = people[0].post("/v1/messages", model="chat", messages=turns, max_tokens=2, temperature=0)
    assert message.json()["content"] == [{"type": "text", "text": " 3"}]
