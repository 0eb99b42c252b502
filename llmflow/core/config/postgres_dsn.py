"""Reads `store.dsn_file` with PostgreSQL's own library, so that it means what it means to `psql`."""

import getpass
import os
import re
from urllib.parse import quote, unquote_to_bytes

FORMS = "a URL like postgres://user:password@host/database, or host=… user=… dbname=…"
ENCODING_HINT = "in a URL's password, write / as %2F"

# The login ends at the first @ that only a host, a database and options follow.
_URL = re.compile(r"(postgres(?:ql)?://)(?:([^/]*?)@)?([^@?]*)(\?(?:\w+=.*)?)?")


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
        unknown = re.match(r'invalid (?:URI query parameter:|connection option) "(\w+)"', str(error))
        # A word at the very start, or before an @, may be a password.
        if unknown and re.search(rf"[?&\s]{unknown[1]}\s*=[^@]*$", dsn):
            raise ValueError(f'has the option "{unknown[1]}", which PostgreSQL does not know') from None
        raise ValueError(f"must hold {FORMS}") from None
    if "=" in parameters.get("host", ""):
        # The library would quote this host, with whatever options it has swallowed.
        raise ValueError("has an @ that was taken for the end of a password; in an option, write @ as %40")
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
    """Percent-encodes what people leave as it is in a password or an option.

    The library would take what follows a password's own @ for the host, and quote it in its errors.
    """
    if not (url := _URL.fullmatch(dsn)):
        if re.match(r"postgres(ql)?://", dsn):
            raise ValueError(f"must hold {FORMS}; {ENCODING_HINT}")
        return dsn
    scheme, login, place, query = url.groups("")
    login = login and f"{quote(unquote_to_bytes(login), safe=':')}@"
    query = re.sub(r"(?<==)[^&]+", lambda value: value[0].replace("=", "%3D"), query)
    return f"{scheme}{login}{place}{query}"


def _is_port(port: str) -> bool:
    return not port or (port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536)
