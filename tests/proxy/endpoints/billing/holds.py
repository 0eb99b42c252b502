"""What the gateway holds for a request, and the most that its engine could bill."""

import json

from budgets.money import Tokens, cost_of
from llmflow.core import config
from proxy.endpoints import ENDPOINTS
from proxy.endpoints.rewriting.isolation import Isolation
from proxy.endpoints.rewriting.prepare import prepare
from proxy.engines.catalogue import Catalogue
from proxy.engines.kinds import ENGINES
from proxy.limits.estimates import hold_for
from tests.proxy.endpoints.billing.engines import most_billed
from tests.proxy.endpoints.samples import CALLER
from tests.support.configuration import model, pool


class Holds:
    def __init__(self, engine, settings):
        self._engine = engine
        self._config = config.loads(
            'cache_isolation = "none"\n' + pool() + model("http://a.example", extra=settings)
        )
        self._catalogue, self._isolation = Catalogue.of(self._config), Isolation(self._config)

    def check(self, path, raw, as_chat=False):
        """Requires that the hold covers the most tokens that can be billed, and returns both."""
        endpoint = ENDPOINTS[path]
        request = prepare(raw, endpoint, CALLER, self._catalogue, self._config.limits, self._isolation)
        request.engine, request.as_chat = ENGINES[self._engine], as_chat
        sent_to, sent = endpoint.for_engine(request)
        most = Tokens(*most_billed(self._engine, sent_to, json.loads(sent), request.model.context_length))
        # Output is dearer, so what is spare of it could hide a prompt that was held short.
        assert most.prompt <= request.most_prompt_tokens, raw
        assert cost_of(most, request.model.cost) <= hold_for(request), raw
        return most, hold_for(request)
