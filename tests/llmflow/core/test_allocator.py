import os
import platform
import subprocess
import sys

import pytest

# One object in 30,000 outlives the others, which is one for each of Python's arenas.
SURGE = """
import psutil
from llmflow.core import allocator
allocator.tune()
for is_surge in (True, False):
    before = psutil.Process().memory_info().rss
    allocator.set_surge("test", is_surge)
    numbers = list(range(1000, 900_000))
    allocator.set_surge("test", False)
    numbers = numbers[::30_000]
    allocator.empty_caches()
    allocator.give_back_free_pages()
    print((psutil.Process().memory_info().rss - before) >> 20)
"""


def kept_mib(**environment):
    command = [sys.executable, "-c", SURGE]
    return list(map(int, subprocess.check_output(command, env=os.environ | environment).split()))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_memory_of_a_surge_goes_back_though_some_objects_outlive_it():
    after_surge, otherwise = kept_mib()
    assert after_surge < 3 < 20 < otherwise


def test_an_allocator_that_the_operator_chose_is_left_alone():
    """This one ends the process if it is given another's block to free."""
    assert kept_mib(PYTHONMALLOC="debug")[0] > 20
