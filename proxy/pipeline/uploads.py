"""Prepares a request whose body is a form with audio in it."""

import math

from accounts.callers import Caller
from proxy.endpoints.audio.decoder import BYTES_PER_SECOND
from proxy.endpoints.audio.decoding import decode_audio
from proxy.endpoints.audio.endpoints import sequences_for
from proxy.endpoints.audio.formats import content_type_for
from proxy.endpoints.audio.upload import read_upload
from proxy.endpoints.prepared import PreparedRequest
from proxy.endpoints.rewriting.parsing import decode, encode
from proxy.endpoints.rewriting.prepare import prepare, require_few_sequences
from proxy.pipeline.parts import Parts
from proxy.pipeline.request import Sink
from proxy.pipeline.running import RunningRequest


async def prepare_upload(raw: bytes, caller: Caller, running: RunningRequest, sink: Sink) -> PreparedRequest:
    parts, request, limits = running.parts, running.request, running.parts.config.limits
    running.unadmitted_bytes = len(raw)
    # Parsing copies the file out of the body.
    request.hold_body(2 * len(raw))
    upload = await read_upload(raw, request.content_type, request.allotment.holder)
    # Clients send a field that they have no value for as an empty one.
    fields = {
        name: values if name == "timestamp_granularities" else values[-1]
        for name, values in upload.fields.items()
        if values[-1]
    }
    prepared = prepare(
        encode(fields), request.endpoint, caller, parts.catalogue, limits, parts.isolation, request.url_model
    )
    running.record.model = prepared.model.name
    samples = await decode_audio(
        upload.file, limits.max_audio_duration, whose=caller.person, on_end=running.note_decoding
    )
    add_audio(prepared, samples, parts)
    request.hold_body(prepared.size)
    sink.headers[b"content-type"] = content_type_for(decode(prepared.body))
    return prepared


def add_audio(prepared: PreparedRequest, samples: bytes, parts: Parts) -> None:
    prepared.samples = samples
    prepared.audio_ms = math.ceil(len(prepared.samples) * 1000 / BYTES_PER_SECOND)
    engines = [parts.cluster.servers[url].engine for url in parts.cluster.upstreams_of(prepared.model)]
    prepared.work.sequences = sequences_for(prepared.audio_ms, engines)
    require_few_sequences(prepared.work, parts.config.limits)
