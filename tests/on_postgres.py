"""Runs pytest on a PostgreSQL of its own: `python -m tests.on_postgres [pytest's arguments]`."""

import os
import subprocess
import sys

import pytest

from tests.support.real import postgres_server


def main():
    try:
        with postgres_server() as server:
            environment = os.environ | {"LLMFLOW_TEST_DATABASE": server.new_database()}
            command = [sys.executable, "-m", "pytest", "-m", "not long and not sqlite", *sys.argv[1:]]
            return subprocess.run(command, env=environment).returncode
    except pytest.skip.Exception as missing:
        return missing.msg


if __name__ == "__main__":
    sys.exit(main())
