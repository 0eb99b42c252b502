import pytest

from proxy.endpoints.rewriting.conversations import conversation_of
from tests.support.configuration import model, pool

SYSTEM = "Be brief. " * 20_000


def keys(hint="", salt="salt", **body):
    return conversation_of({"model": "chat"} | body, hint, salt)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


BODIES = {
    "/v1/chat/completions": lambda *texts: {
        "messages": [{"role": "system", "content": "Hi"}, *turns(*texts)]
    },
    "/v1/messages": lambda *texts: {"system": "Hi", "messages": turns(*texts), "max_tokens": 5},
    "/v1/responses": lambda *texts: {"instructions": "Hi", "input": turns(*texts)},
    "/v1/completions": lambda *texts: {"prompt": "\n".join(texts)},
}


@pytest.mark.parametrize("path", BODIES)
async def test_conversations_return_to_their_servers(start_gateway, start_engine, path):
    engines = [await start_engine() for _ in range(3)]
    gateway = await start_gateway(pool(capacity=6), model(*(engine.url for engine in engines)))
    for names, more in [("ABC", ()), ("CAB", ("Yes.", "Why?")), ("BBA", ("Yes.", "Why?", "So.", "Oh."))]:
        for name in names:
            body = BODIES[path](f"{name * 3} is what I want to ask you about today.", *more)
            assert (await gateway.post(path, {"model": "chat"} | body)).status == 200
    for engine, name, count in zip(engines, "ABC", (3, 4, 2), strict=True):
        assert [name * 3 in str(received.body) for received in engine.received] == [True] * count


@pytest.mark.parametrize("header", ["X-Conversation-Id", "X-Claude-Code-Session-Id", "X-OpenWebUI-Chat-Id"])
async def test_a_header_tells_apart_conversations_that_open_alike(start_gateway, start_engine, header):
    engines = [await start_engine() for _ in range(2)]
    gateway = await start_gateway(pool(), model(*(engine.url for engine in engines)))
    for name in "abbab":
        await gateway.chat(headers={header: name}, user=name)
    assert [[each.body["user"] for each in engine.received] for engine in engines] == [["a"] * 2, ["b"] * 3]


def test_the_clients_own_key_comes_before_a_header_and_the_prompt():
    assert keys("x", prompt_cache_key="k", messages=turns("a")) == keys("y", prompt_cache_key="k", prompt="b")
    assert keys(prompt_cache_key="k", prompt="b") != keys(prompt_cache_key="l", prompt="b")


def test_the_same_words_are_another_conversation_in_another_scope_or_for_another_model():
    asked = {"messages": turns("Hello")}
    assert len({keys(**asked), keys(salt="other", **asked), keys(model="other", **asked)}) == 3


def test_moving_a_cache_mark_or_writing_a_string_as_parts_changes_nothing():
    marked = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
    assert keys(messages=turns(marked)) == keys(messages=turns("Hello", "Yes?", marked))
    assert keys(input="Hello") == keys(input=turns("Hello", "Yes?", "Well"))


def test_questions_after_one_long_document_are_told_apart():
    assert keys(messages=turns(SYSTEM + "Why?")) != keys(messages=turns(SYSTEM + "How?"))


@pytest.mark.parametrize("form", [str, lambda text: [text], lambda text: list(text.encode())])
def test_a_text_prompt_finds_its_last_turn_and_not_that_of_another_with_the_same_beginning(form):
    mine, other = (SYSTEM[:4000] + task * 100 for task in ("Count. ", "Spell. "))
    second = keys(prompt=form(mine + "More. " * 700))
    assert keys(prompt=form(mine))[0] in second
    assert keys(prompt=form(other))[0] not in second
