"""The data folder, and the secret key that is kept in it unless the configuration names one."""

import atexit
import shutil
import tempfile
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

from llmflow.core.config import Config
from llmflow.core.config.secret_references import FileReference
from llmflow.core.config.secrets import create_secret_file, read_secret


def prepare_data_dir(config: Config) -> Path:
    if config.store.kind == "memory":
        folder = Path(tempfile.mkdtemp(prefix="llmflow-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder
    try:
        config.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ImproperlyConfigured(f"cannot create data_dir {config.data_dir}: {error.strerror}") from None
    return config.data_dir


def secret_key(config: Config, data_dir: Path) -> str:
    if config.secret_key_file:
        return read_secret(config.secret_key_file, config)
    path = data_dir / "secret.key"
    try:
        create_secret_file(path)
    except OSError as error:
        raise ImproperlyConfigured(f"cannot write {path}: {error.strerror}") from None
    return read_secret(FileReference(path), config)
