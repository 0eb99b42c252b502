"""The blocks that bound the Batch API, and say where its files are kept."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmflow.core.config import values
from llmflow.core.config.problems import Problem
from llmflow.core.config.secret_references import SecretReference, secret
from llmflow.core.config.sections import Section, attribute, optional_block

_bucket = values.matching(r"[\w.-]{3,255}", "a bucket's name, without s3:// or a path")
_prefix = values.matching(r"[\w-]+(/[\w-]+)*/?", 'a folder in the bucket, like "llmflow/files"')


@dataclass(frozen=True, kw_only=True)
class S3(Section):
    bucket: str = attribute(_bucket)
    prefix: str = attribute(_prefix, "llmflow")
    endpoint_url: str | None = attribute(values.base_url, None)
    region: str | None = attribute(values.text, None)
    access_key_id: str = attribute(values.text)
    secret_access_key_file: SecretReference = attribute(secret)
    ca_file: Path | None = attribute(values.path, None)


@dataclass(frozen=True, kw_only=True)
class Batches(Section):
    enabled: bool = attribute(values.boolean, True)
    max_file_bytes: int = attribute(values.whole(1), 200 << 20)
    max_lines: int = attribute(values.whole(1, 1_000_000), 50_000)
    team_quota_bytes: int = attribute(values.whole(1, 1 << 50), 5 << 30)
    retention: float = attribute(values.duration, "168h")
    folder: Path | None = attribute(values.path, None)
    encryption_key_file: SecretReference | None = attribute(secret, None)
    previous_encryption_key_file: SecretReference | None = attribute(secret, None)
    s3: S3 | None = optional_block(S3)

    def check(self) -> Iterator[Problem]:
        if self.folder and self.s3:
            yield self.source.problem("folder", "files go to a folder or to s3; remove one of the two")
