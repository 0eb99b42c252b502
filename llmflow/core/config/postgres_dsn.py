"""Reads `store.dsn_file` with PostgreSQL's own library, so that it means what it means to `psql`."""

import getpass
import os
import re

FORMS = "a URL like postgres://user:password@host/database, or host=… user=… dbname=…"
ENCODING_HINT = "in a URL's password, write / as %2F"


def connection_parameters(dsn: str) -> dict[str, str]:
    """Raises ValueError. Its text never quotes the DSN, as the library's own messages do."""
    # An installation on SQLite should not pay for loading the driver.
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(_escaped(dsn)).items() if value}
        for host in parameters.get("host", "").split(","):
            if not host.startswith(("/", "@")):
                host.encode("idna")
    except (ProgrammingError, UnicodeError) as error:
        if unknown := re.match(r'invalid (?:URI query parameter:|connection option) "(\w+)"', str(error)):
            raise ValueError(f'has the option "{unknown[1]}", which PostgreSQL does not know') from None
        raise ValueError(f"must hold {FORMS}") from None
    if not all(map(_is_port, parameters.get("port", "").split(","))):
        raise ValueError(f"has a port that is not a number from 1 to 65535; {ENCODING_HINT}")
    if not re.fullmatch(r"-?[0-9]{1,9}", parameters.get("connect_timeout", "0")):
        raise ValueError("has a connect_timeout that is not a whole number of seconds")
    if "dbname" not in parameters and "service" not in parameters:
        # Django needs the name that the library would fall back on.
        user = parameters.get("user") or os.environ.get("PGUSER") or getpass.getuser()
        parameters["dbname"] = os.environ.get("PGDATABASE") or user
    return parameters


def _escaped(dsn: str) -> str:
    """The library would take what follows a password's own @ for the host, and quote it in its errors."""
    if not (url := re.fullmatch(r"(postgres(?:ql)?://)(?:([^/]*)@)?([^?]*)(.*)", dsn)):
        return dsn
    scheme, login, place, query = url.groups()
    if "@" in place:
        raise ValueError(f"has an @ after the host; {ENCODING_HINT}")
    if login is None:
        return dsn
    login = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", login).replace("@", "%40")
    return f"{scheme}{login}@{place}{query}"


def _is_port(port: str) -> bool:
    return not port or (port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536)
