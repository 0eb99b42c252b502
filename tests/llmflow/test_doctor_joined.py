from datetime import timedelta

import pytest
from django.utils import timezone

from llmflow.core.db import settings
from llmflow.core.db.connections import using_database
from llmflow.doctor.engines import check_engines
from proxy.models import JoinedServer
from tests.support.joining import POOL
from tests.support.serve import manage


@pytest.mark.long
def test_joined_servers_are_tried_and_only_within_the_networks(
    configure, joinable, llama_server, django_db_blocker
):
    def report(**options):
        return "\n".join(map(str, check_engines(configure(POOL, joinable(**options)))))

    config, now = configure(POOL, joinable()), timezone.now()
    assert "chat on" not in report()
    assert manage("migrate", "-c", config.path).returncode == 0
    by_name, rows = llama_server.replace("127.0.0.1", "localhost"), JoinedServer.objects
    with django_db_blocker.unblock():
        with using_database(settings.database(config, config.data_dir)):
            for name, url, hours in [("live", by_name, 1), ("lapsed", llama_server, -1)]:
                rows.create(
                    name=name, model="chat", base_url=url, lease=30, expires_at=now + timedelta(hours=hours)
                )
        allowed, barred = report(), report(networks=["127.0.0.2"])
    assert "chat on live: it is llamacpp" in allowed
    assert "lapsed" not in allowed
    assert "outside join.networks" in barred
