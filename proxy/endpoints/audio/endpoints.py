"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
import re
import secrets
from collections.abc import Collection

from llmflow.core.config.schema import Model
from proxy.endpoints.audio import engine_forms
from proxy.endpoints.audio.formats import ENGINE_FORMATS, AudioMeter
from proxy.endpoints.base import Endpoint
from proxy.endpoints.prepared import AUDIO_TEXTS, Body, PreparedRequest, Work
from proxy.endpoints.rewriting.parsing import decode
from proxy.engines.kinds import VLLM, WHISPERCPP, WHISPERCPP_PATHS, Engine
from proxy.errors import invalid

# vLLM runs each clip of a recording as a sequence, all at once. It cuts in the last second of a clip.
CLIP_MS, SHORTEST_CLIP_MS = 30_000, 29_000

_LANGUAGES = ("language", "to_language")
# With the least and the most of each.
_FRACTIONS = {
    "temperature": (0, 1),
    "top_p": (0.001, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.1, 2),
}
_WHOLE_NUMBERS = {"seed": (-(2**63), 2**63 - 1), "top_k": (-1, 2**20), "max_completion_tokens": (1, 2**20)}
_LANGUAGE = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]{2,8})*")


class Transcriptions(Endpoint):
    """Its body is the form's fields as JSON. The audio travels beside that."""

    name = "transcriptions"
    path = "/v1/audio/transcriptions"
    engines = (VLLM.name, WHISPERCPP.name)
    kind = "transcription"
    can_fall_back = True
    takes_audio = True
    meter = AudioMeter

    def normalise(self, body: Body, model: Model) -> Work:
        """Keeps only the fields that it knows, since both engines have others that multiply their work."""
        given = dict(body)
        body.clear()
        body |= {name: given[name] for name in ("model", *AUDIO_TEXTS) if name in given}
        body |= {name: _language(name, given[name]) for name in _LANGUAGES if name in given}
        for kind, bounds in ((float, _FRACTIONS), (int, _WHOLE_NUMBERS)):
            body |= {
                name: _number(name, given[name], kind, *bounds[name]) for name in bounds if name in given
            }
        body["response_format"] = _choice(
            "response_format", given.get("response_format", "json"), ENGINE_FORMATS
        )
        body["stream"] = _choice("stream", given.get("stream", "0"), ("true", "false", "1", "0")) in (
            "true",
            "1",
        )
        if body["stream"] and ENGINE_FORMATS[body["response_format"]] != "json":
            raise invalid("stream", '"stream" needs a response_format of json or text.')
        if asked := given.get(name := "timestamp_granularities"):
            body[name] = sorted({_choice(name, each, ("segment", "word")) for each in asked})
        return Work()

    def for_engine(self, request: PreparedRequest) -> tuple[str, bytes]:
        fields, boundary = decode(request.body), secrets.token_hex(16)
        request.content_type = f"multipart/form-data; boundary={boundary}"
        if request.engine is WHISPERCPP:
            form = engine_forms.for_whispercpp(fields, translates=self.name == Translations.name)
            return WHISPERCPP_PATHS[0], engine_forms.write_form(form, request.samples, boundary, None)
        form = engine_forms.for_vllm(fields)
        return self.path, engine_forms.write_form(form, request.samples, boundary, request.salt)


class Translations(Transcriptions):
    name = "translations"
    path = "/v1/audio/translations"


def sequences_for(audio_ms: int, engines: Collection[Engine]) -> int:
    """The most that any of the engines runs at once. whisper.cpp takes one clip after another."""
    if all(engine is WHISPERCPP for engine in engines):
        return 1
    return 1 + math.ceil(max(0, audio_ms - CLIP_MS) / SHORTEST_CLIP_MS)


def _language(name: str, written: str) -> str:
    if not (match := _LANGUAGE.fullmatch(written.strip().lower())):
        raise invalid(name, f'"{name}" must be a code such as en. Leave it out to have it detected.')
    return match[1]


def _number(name: str, written: str, kind: type[float], least: float, most: float) -> float:
    try:
        if least <= (number := kind(written)) <= most:
            return number
    except ValueError:
        pass
    raise invalid(name, f'"{name}" must be a {"whole " * (kind is int)}number from {least} to {most}.')


def _choice(name: str, written: str, choices: Collection[str]) -> str:
    if (choice := written.strip().lower()) not in choices:
        raise invalid(name, f'"{name}" must be one of {", ".join(choices)}.')
    return choice
