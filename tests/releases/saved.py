"""An installation's files as text in the repository, and back again."""

import json
import shutil

SECRET_FILES = ["master.key", "salt.key", "scim.token", "service.token", "data/secret.key"]


def write_json(path, content):
    """One entry of the list or mapping to a line, which keeps the file short and its diffs readable."""
    if isinstance(content, dict):
        entries = [f"{_json(name)}: {_json(value)}" for name, value in content.items()]
    else:
        entries = map(_json, content)
    opening, closing = "{}" if isinstance(content, dict) else "[]"
    path.write_text(opening + "\n" + ",\n".join(entries) + f"\n{closing}\n", "utf-8")


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def read_json(path):
    return json.loads(path.read_bytes())


def save(folder, database, configuration, saved):
    shutil.rmtree(saved, ignore_errors=True)
    (saved / "spool").mkdir(parents=True)
    (saved / "gateway.hcl").write_text(configuration, "utf-8")
    (saved / "database.sql").write_text(database.dump(), "utf-8")
    write_json(saved / "secrets.json", {name: (folder / name).read_text() for name in SECRET_FILES})
    # A spool file ends in zero bytes, which are saved as a length so that the file stays small text.
    sizes = {}
    for file in (folder / "data/spool").iterdir():
        (saved / "spool" / file.name).write_bytes(file.read_bytes().rstrip(b"\0"))
        sizes[file.name] = file.stat().st_size
    write_json(saved / "spool-sizes.json", sizes)


def restore(saved, installation, database, engine):
    restore_spool(saved, installation.folder)
    installation.configure((saved / "gateway.hcl").read_text("utf-8"), engine)
    database.load((saved / "database.sql").read_text("utf-8"))
    for name, secret in read_json(saved / "secrets.json").items():
        (installation.folder / name).write_text(secret)


def restore_spool(saved, folder):
    (folder / "data/spool").mkdir(parents=True, exist_ok=True)
    for name, size in read_json(saved / "spool-sizes.json").items():
        (folder / "data/spool" / name).write_bytes((saved / "spool" / name).read_bytes().ljust(size, b"\0"))
