"""Takes a multipart form apart, in memory and a step at a time."""

import io
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from llmflow.core.turns import bulk
from proxy.errors import invalid

# So much is parsed before other bodies get a turn.
STEP_BYTES = 256 * 1024
MAX_PARTS = 64
MAX_FIELD_BYTES = 8192


@dataclass(slots=True)
class Upload:
    # Each field's values in the order that they came. Its name has no "[]".
    fields: dict[str, list[str]] = field(default_factory=dict)
    file: bytes = b""

    def add(self, name: str, content: bytes) -> None:
        if name == "file":
            if self.file:
                raise invalid("file", "Send one file in each request.")
            self.file = content
        elif len(content) > MAX_FIELD_BYTES:
            raise invalid(None, f'Each field but "file" is limited to {MAX_FIELD_BYTES} bytes.')
        else:
            self.fields.setdefault(name.removesuffix("[]"), []).append(content.decode(errors="replace"))


async def read_upload(body: bytes, content_type: str, whose: Sequence[Hashable]) -> Upload:
    kind, options = parse_options_header(content_type)
    if kind != "multipart/form-data" or not options.get("boundary"):
        raise invalid(None, 'Send a multipart/form-data body with its boundary, and the audio as "file".')
    upload, name, content = Upload(), "", io.BytesIO()
    try:
        with PushMultipartParser(options["boundary"], max_segment_count=MAX_PARTS) as parser:
            for start in range(0, len(body), STEP_BYTES):
                if start:
                    await bulk.ask(whose)
                for event in parser.parse(body[start : start + STEP_BYTES]):
                    if isinstance(event, MultipartSegment):
                        name, content = event.name, io.BytesIO()
                    elif event is None:
                        upload.add(name, content.getvalue())
                    else:
                        content.write(event)
    except MultipartError:
        # The parser's own words may quote the body.
        raise invalid(None, f"The form is malformed, is cut short, or has over {MAX_PARTS} parts.") from None
    if not upload.file:
        raise invalid("file", '"file" is required, and may not be empty.')
    return upload
