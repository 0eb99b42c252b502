from django.apps import AppConfig

from llmflow.core import config


class ProxyConfig(AppConfig):
    name = "proxy"

    def ready(self) -> None:
        if config.current().redis:
            # Imported here, so that a gateway without Redis does not load its client for every command.
            from accounts.changes import changed
            from proxy.redis.broadcasts import publish

            changed.connect(publish)
