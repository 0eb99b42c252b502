"""Random requests against vLLM's own server: no bill passes its hold, and no field of vLLM's is left out."""

import os
import tempfile
from pathlib import Path

import django
import httpx

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from tests.benchmarks.vllm_clients import START_SECONDS  # noqa: E402
from tests.proxy.endpoints.billing import requests  # noqa: E402
from tests.proxy.endpoints.billing.real import check_bills  # noqa: E402
from tests.support.real import SCRIPTS, engine_server  # noqa: E402

CONTEXT = 1024
CASES_FOR_EACH_PATH = 100
OPTIONS = ["--max-model-len", CONTEXT, "--trust-request-chat-template"]
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
TEMPLATE = ["--chat-template", SCRIPTS / "tools-and-thinking.jinja"]


def fields_of(url, paths):
    """The fields that the server's own description gives for these paths."""
    described = httpx.get(f"{url}/openapi.json", timeout=120, trust_env=False).json()
    for path in paths:
        schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for form in schema.get("anyOf", [schema]):
            yield from described["components"]["schemas"][form["$ref"].rpartition("/")[2]]["properties"]


def show(folder, url, paths, known):
    fields = set(fields_of(url, paths))
    assert not (missing := fields - {*known, *requests.CONTENT_FIELDS}), missing
    statuses = check_bills(folder, url, "vllm", CONTEXT, paths, CASES_FOR_EACH_PATH * len(paths))
    print(f"Requests by status, from all {len(fields)} fields; each that got 200 was billed within its hold")
    for path in paths:
        print(f"  {path:24}{ {status: n for (at, status), n in sorted(statuses.items()) if at == path} }")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, options, paths, known in [
            ("generate", [*TOOLS, *TEMPLATE], requests.GENERATING, requests.GENERATING_FIELDS),
            ("pooling", [], requests.POOLING, requests.POOLING_FIELDS),
        ]:
            arguments = ["--runner", kind, *OPTIONS, *options]
            with engine_server("vllm-server", folder / "log", *arguments, timeout=START_SECONDS) as url:
                show(folder / kind, url, paths, known)


if __name__ == "__main__":
    main()
