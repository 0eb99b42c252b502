import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "benchmarks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py") if "__main__" in path.read_text())


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_can_be_imported_without_pytests_set_up(name, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    command = [sys.executable, "-c", f"import tests.benchmarks.{name}"]
    done = subprocess.run(command, cwd=FOLDER.parent.parent, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
