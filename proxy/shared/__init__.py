"""This replica's link to the others, through Redis or Valkey. docs/replicas.md explains the whole."""

from proxy.shared.link import Link
from proxy.shared.notices import Notices

__all__ = ["Link", "Notices"]
