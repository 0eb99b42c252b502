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
