import sys

import pytest

from tests.support import tutorial

ROOT = tutorial.PAGE.parents[1]


@pytest.mark.long
def test_the_tutorial_prints_what_it_shows(tmp_path):
    """With the checkout's code. tests/packaging/installed.py runs its first step too."""
    (clone := tmp_path / "llmflow").mkdir()
    (clone / "tests").symlink_to(ROOT / "tests")
    (command := clone / "llmflow").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/manage.py" "$@"\n')
    command.chmod(0o755)
    tutorial.follow(clone, installation='PATH="$PWD:$PATH"\n')
