import gzip
import hashlib

import pytest
from django.conf import settings

from llmflow.console.ui.assets import url_of_asset

VENDOR = settings.FRONT_END_DIR / "static" / "vendor"


def test_the_vendored_files_match_their_checksums():
    listed = {
        name: digest for digest, name in map(str.split, (VENDOR / "SHA256SUMS").read_text().splitlines())
    }
    found = {path.relative_to(VENDOR).as_posix(): path.read_bytes() for path in VENDOR.glob("*/*")}
    assert {name: hashlib.sha256(content).hexdigest() for name, content in found.items()} == listed


@pytest.mark.filterwarnings("error:StreamingHttpResponse must consume")
async def test_a_file_is_served_compressed_under_asgi_without_a_warning(gateway):
    reply = await gateway.get(url_of_asset("console.css"), headers={"accept-encoding": "gzip"})
    assert gzip.decompress(reply.body) == (VENDOR.parent / "console.css").read_bytes()
    assert "immutable" in reply.headers["cache-control"]


def test_a_file_is_kept_for_good_only_under_its_present_version(client, configure):
    assert client.get("/console/static/console.css?v=older")["Cache-Control"] == "max-age=3600"


@pytest.mark.parametrize("name", ["../manage.py", "vendor", "vendor/README.md", "absent.css"])
def test_nothing_else_is_served(client, name):
    assert client.get(f"/console/static/{name}").status_code == 404
