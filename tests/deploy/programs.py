"""The files in deploy/, and the real programs that read them."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.real import INSTALLED

ROOT = Path(__file__).parent.parent.parent
DEPLOY = ROOT / "deploy"


def program(name):
    folders = [INSTALLED / "prometheus/usr/bin", INSTALLED / "compose/bin", "/usr/sbin", "/usr/bin"]
    if not (found := shutil.which(name, path=":".join(map(str, folders)))):
        pytest.skip(f"{name} is not installed: see tests/real/install-prometheus and .ci/run")
    return found


def output(*command, timeout=120, **options):
    """All that a command says. It must succeed."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def adapted(name, replacements):
    """A file of deploy/ with this machine's paths and ports in place of an installation's."""
    text = (DEPLOY / name).read_text()
    for old, new in replacements.items():
        assert old in text, f"{name} no longer says {old}"
        text = text.replace(old, str(new))
    return text
