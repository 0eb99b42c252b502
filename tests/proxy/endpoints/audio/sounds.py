"""Audio files and forms, made in memory."""

import io
import struct
import wave

import av
import httpx


def wav(seconds, rate=16_000, *, claims=None):
    """A hum. With `claims`, its header gives that many bytes of sound in place of the truth."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        period = struct.pack("<100h", *[3000] * 50, *[-3000] * 50)
        writer.writeframes((period * int(seconds * rate // 100 + 1))[: 2 * round(seconds * rate)])
    content = file.getvalue()
    return content if claims is None else content[:40] + struct.pack("<I", claims) + content[44:]


def converted(content, container, codec, rate=48_000):
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", container) as target:
        track = target.add_stream(codec, rate=rate, layout="stereo")
        for frame in (*source.decode(audio=0), None):
            target.mux(track.encode(frame))
    return file.getvalue()


def form(file, **fields):
    """The body and its headers, as an SDK writes them."""
    request = httpx.Request("POST", "http://a.example", data=fields, files={"file": ("private.wav", file)})
    return request.read(), {"content-type": request.headers["content-type"]}
