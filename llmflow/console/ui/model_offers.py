"""Which models the snippets and the playground offer for each kind of call."""

from llmflow.core.config.schema import Model
from proxy.engines.catalogue import Catalogue


def offered_for(kind: str, catalogue: Catalogue) -> list[Model]:
    """The best first. A model of unknown kind is offered for a chat, after those that are known for it."""

    def rank(model: Model) -> tuple[bool, ...]:
        # Where no server has said, a price for output is the best sign that a model writes.
        return not catalogue.kinds_of(model), model.retires_at is not None, not model.cost.stated_output

    current = (model for model in catalogue.models.values() if not model.is_retired)
    return sorted((model for model in current if (*catalogue.kinds_of(model), "chat")[0] == kind), key=rank)
