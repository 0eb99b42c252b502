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
# Each key is read among other objects, and so has a page of its own.
SCATTERED_KEYS = """
import gc, orjson, psutil
from llmflow.core import allocator
allocator.tune()
before = psutil.Process().memory_info().rss
allocator.set_surge("test", True)
bodies = [(orjson.loads(b'{"key %d":0}' % number), list(range(1000, 1200))) for number in range(4000)]
allocator.set_surge("test", False)
del bodies
gc.collect()
allocator.empty_caches()
allocator.give_back_free_pages()
print((psutil.Process().memory_info().rss - before) >> 20)
"""
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def kept_mib(script=SURGE, **environment):
    command = [sys.executable, "-c", script]
    return list(map(int, subprocess.check_output(command, env=os.environ | environment).split()))


@needs_glibc
def test_the_keys_that_orjson_remembers_of_a_surge_keep_no_memory():
    assert kept_mib(SCATTERED_KEYS)[0] < 4


@needs_glibc
def test_the_memory_of_a_surge_goes_back_though_some_objects_outlive_it():
    after_surge, otherwise = kept_mib()
    assert after_surge < 3 < 20 < otherwise


def test_an_allocator_that_the_operator_chose_is_left_alone():
    """This one ends the process if it is given another's block to free."""
    assert kept_mib(PYTHONMALLOC="debug")[0] > 20
