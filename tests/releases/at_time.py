"""Runs a script with the clock started at a given time: `python at_time.py TIME SCRIPT [ARGUMENTS]`."""

import runpy
import sys
from datetime import datetime
from pathlib import Path

import time_machine

if __name__ == "__main__":
    _, start, *sys.argv = sys.argv
    # The script's own checkout must supply the code, as it would if Python had been given the script.
    sys.path[0] = str(Path(sys.argv[0]).parent)
    with time_machine.travel(datetime.fromisoformat(start)):
        runpy.run_path(sys.argv[0], run_name="__main__")
