"""Gives each request its turn, a server and a priority, by the rules in `fairshare`."""

from proxy.scheduling.dispatcher import Dispatcher
from proxy.scheduling.places import Grant, Place, Reclaimed

__all__ = ["Dispatcher", "Grant", "Place", "Reclaimed"]
