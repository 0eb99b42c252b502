"""Runs the commands of docs/tutorial.md in one shell, and compares what they print with what it shows."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import free_port
from tests.support.real import INSTALLED

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)


def follow(clone, installation=None):
    """`installation` is a script that stands in for the first step, which installs llmflow."""
    if not (INSTALLED / "smollm2.gguf").exists():
        pytest.skip("llama-server is not installed: run tests/real/llama-server --version")
    if not shutil.which("jq"):
        pytest.skip("jq is not installed: apt-get install jq")
    first, *rest = blocks("sh")
    engine_port = free_port()
    script = "".join([installation or first, *rest]).replace(":8080", f":{free_port()}")
    script = script.replace(":18200", f":{engine_port}")
    script = script.replace("llama-server >", f"llama-server --port {engine_port} >")
    printed = _run(script, clone)
    for shown in blocks("text"):
        assert re.search(re.escape(shown).replace("…", ".+"), printed), f"{shown}\nis not in:\n{printed}"


def _run(script, folder):
    log = folder.parent / "terminal.log"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLMFLOW_")}
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, log.read_text()
    finally:
        # A step that fails leaves the engine and the gateway running.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return log.read_text()
