import errno
import os
from pathlib import Path

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from llmflow.core.data_dir import prepare_data_dir


@pytest.fixture
def folder(tmp_path):
    usual = os.umask(0o022)
    (folder := tmp_path / "first/data").mkdir(0o755, parents=True)
    yield folder
    os.umask(usual)


def open_to_others(folder):
    return {path.name for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077}


def test_a_new_database_and_its_wal_files_are_private_in_a_folder_that_is_shared(folder, install):
    (folder / "notes.txt").touch()
    install("sqlite")
    connection.cursor().execute("CREATE TABLE people (name)")
    assert len(list(folder.glob("llmflow.sqlite3*"))) == 3
    assert open_to_others(folder) == {"data", "notes.txt"}


def test_older_files_and_their_folder_are_made_private(folder, configure):
    (folder / "spool").mkdir()
    for name in ("llmflow.sqlite3", "llmflow.sqlite3-wal", "secret.key", "spool/old.damaged"):
        (folder / name).touch()
    assert open_to_others(prepare_data_dir(configure(f'data_dir = "{folder}"'))) == set()


def test_another_users_copy_does_not_stop_the_start_but_their_open_database_does(
    folder, configure, monkeypatch
):
    def chmod(path, mode, usual=Path.chmod):
        if path.name in of_another_user:
            raise PermissionError(errno.EPERM, "Operation not permitted", str(path))
        usual(path, mode)

    of_another_user, active = {"llmflow.sqlite3.old"}, configure(f'data_dir = "{folder}"')
    (folder / "llmflow.sqlite3.old").touch()
    monkeypatch.setattr(Path, "chmod", chmod)
    assert open_to_others(prepare_data_dir(active)) == {"llmflow.sqlite3.old"}
    (folder / "llmflow.sqlite3").chmod(0o644)
    of_another_user.add("llmflow.sqlite3")
    with pytest.raises(ImproperlyConfigured, match=r"llmflow\.sqlite3: Operation not permitted"):
        prepare_data_dir(active)
