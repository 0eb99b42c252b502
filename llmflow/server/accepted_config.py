"""Hands a new worker the configuration that the others run on.

The file itself may hold an edit that a reload has refused, or that nobody has asked for yet.
"""

import copyreg
import dataclasses
import os
import pickle
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llmflow.core import config

# Names a file in a folder that only the supervisor's user can enter.
VARIABLE = "LLMFLOW_ACCEPTED_CONFIG"


def save(path: Path) -> None:
    # A worker runs in another folder.
    accepted = dataclasses.replace(config.current(), path=config.current().path.absolute())
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(accepted))
    draft.replace(path)


def take_up() -> None:
    config.activate(pickle.loads(Path(os.environ[VARIABLE]).read_bytes()))


def _read_only(blocks: dict[str, Any]) -> MappingProxyType[str, Any]:
    return MappingProxyType(blocks)


copyreg.pickle(MappingProxyType, lambda blocks: (_read_only, (dict(blocks),)))
