"""Redis knows people by number, but counts a synthetic key's rate limits under a hash of its subject."""

from accounts.models import Key
from budgets.ledger.erased import SYNTHETIC_ID
from llmflow.core import config
from proxy.redis.client import blocking_client


def forget() -> None:
    """Deletes what is counted for synthetic keys that no longer exist. It blocks."""
    with blocking_client(config.current()) as client:
        names = client.scan_iter("llmflow:*jwt-*", count=1000)
        key_ids = {name: found[0] for name in names if (found := SYNTHETIC_ID.search(str(name)))}
        existing = Key.objects.only("pk").in_bulk(set(key_ids.values()))
        for name, key_id in key_ids.items():
            if key_id not in existing:
                client.delete(name)
