"""The error for a refused sign-in, and the counting of such errors against the client's network."""

import contextlib
import math
from collections.abc import Iterator
from typing import cast

from django.http import HttpRequest

from accounts import auth_failures
from accounts.identity.models import LinkRequest
from llmflow.core.http import GatewayRequest


class SignInRefused(Exception):
    """The message is shown to the person, on a page whose HTTP status is `status`."""

    def __init__(self, message: str, status: int = 403) -> None:
        super().__init__(message)
        self.status = status


class NeedsConfirmation(SignInRefused):
    """`link_requests.recording` stores the request, for an admin to decide."""

    def __init__(self, message: str, request: LinkRequest) -> None:
        super().__init__(message)
        self.request = request


@contextlib.contextmanager
def counting_failures(request: HttpRequest, secret: str | None = None) -> Iterator[None]:
    """Only a failure meets the limit, so that a neighbour's guesses lock nobody out."""
    try:
        yield
    except SignInRefused:
        if wait := auth_failures.limit.count(cast(GatewayRequest, request).client_address, secret):
            message = f"Too many failed sign-ins from your network. Try again in {math.ceil(wait)} seconds."
            raise SignInRefused(message, 429) from None
        raise
