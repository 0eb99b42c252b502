"""Reads `redis.url_file`, as `redis-cli` and redis-py write it."""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

FORM = "must hold a URL: redis://:password@host:port/0, with any / ? # in the password percent-encoded"

# Each scheme, with the one by which redis-py knows it.
_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss", "unix": "unix"}
_OPTIONS = {"host", "port", "path", "db", "username", "password", "client_name", "ssl"}
_TLS_OPTIONS = {
    *("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_password"),
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_min_version", "ssl_ciphers"),
    *("ssl_include_verify_flags", "ssl_exclude_verify_flags"),
}
# These tune a pool, its retries or its replies. A replica has one connection, with deadlines of its own.
_WITHOUT_EFFECT = {
    *("max_connections", "timeout", "health_check_interval", "retry_on_timeout", "retry_on_error"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size"),
    *("protocol", "legacy_responses", "decode_responses", "encoding", "encoding_errors"),
    *("lib_name", "lib_version"),
}


def connection_options(url: str) -> dict[str, Any]:
    """The arguments for redis-py's asynchronous connection, with `connection_class`.

    Raises ValueError, whose text never quotes the URL.
    """
    # A gateway without Redis should not pay for loading its library.
    from redis.asyncio.connection import Connection, SSLConnection

    options = _parse(url)
    kind = options.setdefault("connection_class", Connection)
    if (wanted := options.pop("ssl", None)) is not None:
        if wanted.lower() in ("true", "yes", "1") and kind in (Connection, SSLConnection):
            kind = options["connection_class"] = SSLConnection
        elif wanted.lower() not in ("false", "no", "0") or kind is SSLConnection:
            raise ValueError('has an "ssl" option that does not fit its scheme; rediss:// alone asks for TLS')
    if kind is not SSLConnection and (stray := sorted(options.keys() & _TLS_OPTIONS)):
        raise ValueError(f'has the option "{stray[0]}", which needs rediss://')
    if "ssl_cert_reqs" in options:
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
        if options["ssl_cert_reqs"] not in ("none", "optional", "required"):
            raise ValueError('must give "ssl_cert_reqs" as none, optional or required')
    return options


def _parse(url: str) -> dict[str, Any]:
    from redis.asyncio.connection import parse_url

    scheme, _, rest = url.partition("://")
    try:
        parts = urlsplit(url := f"{_SCHEMES[scheme.lower()]}://{rest}")
        options: dict[str, Any] = dict(parse_url(url))
        options.get("host", "").encode("idna")
        int(options.get("port", 0))
    except (KeyError, ValueError) as error:
        named = re.match(r"Invalid value for '(\w+)'", str(error))
        raise ValueError(f'has a wrong value for "{named[1]}"' if named else FORM) from None
    is_socket = parts.scheme == "unix"
    foreign = {"host", "port"} if is_socket else {"path"}
    if "#" in url or options.keys() & foreign or (is_socket and not parts.path):
        raise ValueError(FORM)
    if not is_socket and ("@" in parts.path or ("@" in parts.query and not parts.path)):
        raise ValueError(FORM)
    if unknown := sorted(parse_qs(parts.query).keys() - _OPTIONS - _TLS_OPTIONS - _WITHOUT_EFFECT):
        raise ValueError(f'has the option "{unknown[0][:40]}", which is not one of a Redis connection')
    # redis-py would take a name for database 0, which two installations would then share.
    if options.get("db", 0) < 0 or not (is_socket or re.fullmatch(r"(/[0-9]{1,9})?/?", parts.path)):
        raise ValueError("must give the database as a number, like redis://host:6379/0")
    if parts.username and parts.password is None and "password" not in options:
        # For redis-cli, a lone word before the @ is the password.
        options["password"] = options.pop("username")
    return {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
