"""Files through `serve` and the official SDK, and the steps of docs/reference/batches.md for operators."""

import hashlib
import socket
import zipfile
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support.configuration import write_config
from tests.support.files import form, line
from tests.support.processes import wait_until
from tests.support.s3 import s3_bucket
from tests.support.serve import manage, serving

pytestmark = pytest.mark.long

CONTENT = b"".join(line(f"private-{number}") + b"\n" for number in range(20_000))
MB = 1 << 20


def sdk(served, key):
    client = httpx.Client(trust_env=False, timeout=120)
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0, http_client=client)


def findings(config_path):
    return [each for each in manage("doctor", "-c", config_path).stdout.splitlines() if " files: " in each]


def memory(served, name):
    """In bytes. "VmHWM" is the most that it has ever held."""
    status = Path(f"/proc/{served.process.pid}/status").read_text().splitlines()
    return next(int(each.split()[1]) for each in status if each.startswith(name)) * 1024


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3_bucket(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket


@pytest.mark.parametrize("place", ["data_dir", "s3"])
def test_the_largest_file_goes_up_and_down_in_little_memory_and_one_byte_more_is_refused(
    serve, tmp_path, request, place
):
    served = serve(f"batches {{\n{request.getfixturevalue('bucket').block()}\n}}" if place == "s3" else "")
    client, path = sdk(served, served.new_key()), tmp_path / "large.jsonl"
    with path.open("wb") as large:
        large.write(CONTENT)
        large.truncate(200 * MB)
    before = memory(served, "VmRSS")

    file, digest = client.files.create(file=path.open("rb"), purpose="batch"), hashlib.sha256()
    with client.files.with_streaming_response.content(file.id) as download:
        for piece in download.iter_bytes():
            digest.update(piece)
    assert digest.digest() == hashlib.file_digest(path.open("rb"), "sha256").digest()
    assert memory(served, "VmHWM") - before < 60_000_000
    assert client.files.delete(file.id).deleted

    for size in (200 * MB + 1, 300 * MB):
        with path.open("r+b") as large, pytest.raises(openai.APIStatusError, match="limited to 209,715,200"):
            large.truncate(size)
            client.files.create(file=large, purpose="batch")
    assert list(client.files.list()) == []
    assert list(tmp_path.glob("data/batch-files/file-*")) == []


def test_an_upload_is_never_on_a_disk_in_clear_and_is_not_listed_after_a_kill(serve, tmp_path):
    served = serve()
    key, (body, headers) = served.new_key(), form(CONTENT, filename="private.jsonl")
    headers |= {"host": "a", "authorization": f"Bearer {key}", "content-length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection(("127.0.0.1", served.port)) as connection:
        connection.sendall(f"POST /v1/files HTTP/1.1\r\n{head}\r\n".encode() + body[:-1000])
        wait_until(lambda: list(tmp_path.glob("data/batch-files/*/000001")), served.process, served.log)
        writing = [each.path for each in psutil.Process(served.process.pid).open_files() if each.mode != "r"]
        served.process.kill()
        served.process.wait()
    assert [path for path in writing if not path.startswith(str(tmp_path))] == []
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"private" in path.read_bytes()] == []
    assert list(sdk(serve(), key).files.list()) == []


def test_files_are_backed_up_restored_into_s3_and_brought_under_a_new_key(tmp_path, bucket):
    archive, old, new = tmp_path / "backup.zip", tmp_path / "old", tmp_path / "new"
    with serving(old) as served:
        client = sdk(served, key := served.new_key())
        expiry = {"anchor": "created_at", "seconds": 3600}
        file = client.files.create(file=("private.jsonl", CONTENT), purpose="batch", expires_after=expiry)
        others = [client.files.create(file=b"{}", purpose="batch") for _ in range(2)]
        assert client.files.wait_for_processing(file.id) == file
        assert list(client.files.list(limit=1, order="asc")) == [file, *others]
    assert manage("backup", "-c", served.config_path, "--without-files", archive).returncode == 0
    assert not [name for name in zipfile.ZipFile(archive).namelist() if name.startswith("files/")]
    assert manage("backup", "-c", served.config_path, archive).returncode == 0

    in_s3 = f'batches {{\n{bucket.block("restored")}\nencryption_key_file = "salt.key"\n}}'
    config_path = write_config(new, in_s3)
    restored = manage("restore", "-c", config_path, archive)
    assert restored.returncode == 0, restored.stderr
    stored = bucket.contents("restored/file-")
    assert len(stored) > 3
    assert not [name for name, content in stored.items() if b"private" in content]
    assert "3 files and batches wait for the new key" in findings(config_path)[-1]

    with serving(new, in_s3) as served:
        client = sdk(served, key)
        assert (client.files.retrieve(file.id), client.files.content(file.id).content) == (file, CONTENT)
        wait_until(lambda: "the present key" in findings(config_path)[-1], served.process, served.log)
        assert client.files.content(file.id).content == CONTENT
        for each in (file, *others[1:]):
            client.files.delete(each.id)
    assert list(bucket.contents("restored/file-")) == [f"restored/{others[0].id}/000000"]

    elsewhere, keyless = findings(write_config(new, f"batches {{\n{bucket.block('elsewhere')}\n}}"))[1:]
    assert "FAILED" in elsewhere and "is not where the stored files are" in elsewhere
    assert "FAILED" in keyless and "previous_encryption_key_file" in keyless
    assert "--without-files" in manage("backup", "-c", config_path, archive).stderr
    wrong_secret = bucket.block().replace('"test"', '"other"')
    (refused,) = findings(write_config(new, f"batches {{\n{wrong_secret}\n}}"))
    assert "FAILED" in refused and "check batches.s3" in refused
