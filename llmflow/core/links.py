"""The gateway's own address, for links that are read outside a page: in mail, or from a command."""

from urllib.parse import urlsplit

from llmflow.core import config

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def absolute(path: str) -> str:
    """Never from a request's Host header, with which anyone could have a secret link point at their site."""
    active = config.current()
    if active.public_url:
        return active.public_url + path
    if sso := next(iter(active.sso_blocks.values()), None):
        return urlsplit(sso.redirect_url)._replace(path="", query="").geturl() + path
    listen = active.listen._replace(host=_LOOPBACK_FOR.get(active.listen.host, active.listen.host))
    return f"http://{listen}{path}"
