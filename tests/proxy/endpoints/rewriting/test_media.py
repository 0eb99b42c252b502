import pytest

from proxy.endpoints import ENDPOINTS
from proxy.endpoints.prepared import TOKENS_PER_MEDIA
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import WITHOUT_MEDIA, body_for, rewrite

CHAT = "/v1/chat/completions"
URL = "https://other.example/cat.png"


def screen(part, path=CHAT):
    return rewrite(path, body_for(path, part, model="limited"))


@pytest.mark.parametrize("path", sorted(set(ENDPOINTS) - WITHOUT_MEDIA))
def test_a_url_is_refused_however_and_wherever_it_is_given(path):
    for part in [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "input_image", "image_url": URL},
        {"type": "text", "text": "", "uuid": "a", "video_url": URL},
        {"audio_url": {"url": URL}},
        {"type": "input_audio", "input_audio": {"data": URL}},
        {"text": "a", "image": URL},
        {"text": "a", "image": ["data:,", URL]},
        {"image_pil": URL},
        {"type": "input_audio", "input_audio": {"type": "text", "data": URL}},
        {"type": "input_file", "file_url": URL},
        {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": URL}}]},
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": URL}]},
    ]:
        with pytest.raises(ApiError) as raised:
            screen(part, path)
        assert "link to one of: img.example" in raised.value.message


@pytest.mark.parametrize(
    "url",
    [
        "https://img.example@other.example/a",
        "https://img.example.other.example/a",
        "https://img.example\\@other.example/a",
        "https://img.example#@other.example/a",
        "https://img.example/a\n",
        " https://img.example/a",
        "//img.example/a",
        "file:///picture.png",
    ],
)
def test_a_url_that_only_resembles_a_listed_host_is_refused(url):
    with pytest.raises(ApiError):
        screen({"image_url": url})


@pytest.mark.parametrize(
    "url", ["https://IMG.example:8443/a.png?b=c", "data:;base64," + "A" * 100_000], ids=len
)
def test_allowed_media_is_sized_by_the_item_and_not_by_its_bytes(url):
    request = screen({"image_url": {"url": url}})
    assert url.encode() in request.body
    assert TOKENS_PER_MEDIA <= request.prompt_estimate < TOKENS_PER_MEDIA + 100


def test_the_arguments_of_a_tool_are_not_media():
    request = screen({"type": "tool_use", "input": {"url": URL, "uuid": 7}}, "/v1/messages")
    assert URL.encode() in request.body
    assert request.media_items == 0


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/embeddings", "/tokenize"])
def test_a_messages_reasoning_is_screened_like_its_content(path, field):
    def send(reasoning):
        messages = [{"role": "assistant", "content": "", field: reasoning}]
        return rewrite(path, {"model": "chat", "input" if "responses" in path else "messages": messages})

    assert URL.encode() in send(URL).body
    with pytest.raises(ApiError):
        send({"type": "prompt_embeds", "uuid": "u", "image_url": {"url": URL}})


@pytest.mark.parametrize(
    "part", [{"type": "prompt_embeds", "data": "AAAA"}, {"prompt_embeds": 1, "data": "A"}]
)
def test_a_part_that_is_a_prompts_embeddings_is_refused(part):
    with pytest.raises(ApiError) as raised:
        screen(part)
    assert raised.value.param == "prompt_embeds"


@pytest.mark.parametrize(
    ("part", "items"),
    [
        ({"type": "image_embeds", "image_embeds": "AAAA"}, 1),
        ({"type": "document", "source": {"type": "text", "data": f"{URL} is a link"}}, 0),
        ({"type": "redacted_thinking", "data": "AAAA"}, 0),
    ],
)
def test_only_media_counts_as_media(part, items):
    assert screen(part).media_items == items
