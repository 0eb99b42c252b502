"""The code of docs/guides/researcher/large-job.md, as a researcher pastes it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.configuration import model, pool

GUIDE = Path(__file__).parents[3] / "docs/guides/researcher/large-job.md"


@pytest.mark.long
def test_the_guides_code_prints_an_answer_to_each_question(serve, llama_server, tmp_path):
    served = serve(pool(capacity=2), model(llama_server, engine="llamacpp"))
    code = "".join(re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL))
    command = [sys.executable, "-c", code.replace("https://llm.example", served.url)]
    environment = os.environ | {"LLMFLOW_API_KEY": served.new_key(), "no_proxy": "*"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("batch_") and "has no answer" not in done.stdout
    assert sorted(re.findall(r"^q(\d) \S", done.stdout, re.MULTILINE)) == list("0123456789")
