"""Who is calling the inference API."""

from proxy.auth.authenticator import Authenticator

__all__ = ["Authenticator"]
