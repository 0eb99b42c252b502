"""SeaweedFS, as an S3 server with one bucket."""

import contextlib
import os

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import free_port, running, wait_until
from tests.support.real import INSTALLED

WEED = INSTALLED / "seaweedfs/bin/weed"
KEY_ID, SECRET = "test", "test-secret"


class Bucket:
    def __init__(self, url, folder):
        self.url, self._secret_file = url, folder / "s3.secret"
        self._secret_file.write_text(SECRET)
        self._bucket = boto3.resource(
            "s3",
            endpoint_url=url,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        ).Bucket("llm")

    def block(self, prefix="llmflow"):
        """For inside a `batches` block."""
        return f"""s3 {{
          endpoint_url           = "{self.url}"
          bucket                 = "llm"
          prefix                 = "{prefix}"
          access_key_id          = "{KEY_ID}"
          secret_access_key_file = "{self._secret_file}"
        }}"""

    def contents(self, prefix):
        return {each.key: each.get()["Body"].read() for each in self._bucket.objects.filter(Prefix=prefix)}

    def is_ready(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            self._bucket.create()
        with contextlib.suppress(BotoCoreError, ClientError):
            return self._bucket.put_object(Key="ready", Body=bytes(4096))
        return False


@contextlib.contextmanager
def s3_bucket(folder):
    if not WEED.exists():
        pytest.skip("SeaweedFS is not installed: run tests/real/install")
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        *(WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.preStopSeconds=0", "-s3", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    credentials = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    with running(command, log := folder / "log", env=os.environ | credentials, cwd=folder) as process:
        try:
            bucket = Bucket(f"http://127.0.0.1:{ports['s3.port']}", folder)
            wait_until(bucket.is_ready, process, log)
            yield bucket
        finally:
            # It would take many seconds to stop in order, and nothing in it is kept.
            process.kill()
