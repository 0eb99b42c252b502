from abc import ABC, abstractmethod

from llmflow.core.config.schema import Model
from proxy.endpoints.error_formats import OPENAI, ErrorFormat
from proxy.endpoints.meter import Meter
from proxy.endpoints.prepared import Body, PreparedRequest, Work
from proxy.engines.kinds import LLAMACPP, VLLM


class Endpoint(ABC):
    """All that the pipeline needs to know about one API."""

    # As it appears in records and metrics.
    name: str
    # The same on the gateway and on the engine.
    path: str
    # Other paths that lead to it on the gateway.
    aliases: tuple[str, ...] = ()
    engines: tuple[str, ...] = (VLLM.name, LLAMACPP.name)
    # The kind of model that serves it. With None, every model does.
    kind: str | None = None
    # Whether another model's answer can stand in. Embeddings, scores and token IDs cannot.
    can_fall_back = False
    # Whether its body is a form with audio in it.
    takes_audio = False
    # The fields in which media can appear.
    content_fields: tuple[str, ...] = ()
    # Removed here, besides those that are removed everywhere.
    removed_fields: tuple[str, ...] = ()
    # Whether it can be translated, for a server that keeps cache scopes apart only on chat.
    can_go_as_chat = False
    # Whether `for_engine` always reads the body again, which a large one must not do on the event loop.
    rewrites_for_engine = False
    error_format: ErrorFormat = OPENAI
    meter: type[Meter] = Meter

    @abstractmethod
    def normalise(self, body: Body, model: Model) -> Work:
        """Checks the fields that decide the work, and rewrites them so that they can mean nothing else."""

    def for_engine(self, request: PreparedRequest) -> tuple[str, bytes]:
        """The path and the body for `request.engine`."""
        return self.path, request.body
