"""Gives each request a server and a priority, by the rules in `fairshare`."""

from proxy.scheduling.dispatcher import Dispatcher, Grant

__all__ = ["Dispatcher", "Grant"]
