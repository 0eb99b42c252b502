"""Django's connections against a real server that stops and freezes."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from django.db import OperationalError
from django.db.utils import ConnectionHandler

from llmflow.core.db import settings as db_settings
from llmflow.core.db.postgres import POOL_SIZE
from tests.support.clock import eventually
from tests.support.real import postgres_server

WAIT_SECONDS = 2


@pytest.fixture(scope="module")
def server():
    with postgres_server() as server:
        yield server


class Database:
    """Queries as the gateway does: on worker threads, giving the connection back each time."""

    def __init__(self, url, threads):
        # Django keeps one pool for each alias.
        self.url, self._threads, self._alias = url, threads, uuid.uuid4().hex
        self._connections = ConnectionHandler(
            {"default": {}, self._alias: db_settings.postgres(url, WAIT_SECONDS)}
        )

    @property
    def connection(self):
        return self._connections[self._alias]

    def query(self, statement="SELECT 1", before=lambda: None):
        try:
            with self.connection.cursor() as cursor:
                before()
                return cursor.execute(statement).fetchone()[0]
        finally:
            self.connection.close()

    def start(self, *arguments, **options):
        return self._threads.submit(self.query, *arguments, **options)

    def answers(self, tries):
        return any(self.start().exception() is None for _ in range(tries))


@pytest.fixture
def database(server, django_db_blocker):
    with django_db_blocker.unblock(), ThreadPoolExecutor(2 * POOL_SIZE) as threads:
        yield (database := Database(server.new_database(), threads))
        database.connection.close_pool()


def test_a_frozen_server_keeps_no_thread_and_is_used_again_once_it_thaws(server, database):
    try:
        with pytest.raises(OperationalError, match="no answer within 2 s"):
            database.start(before=server.freeze).result(30)
        assert isinstance(database.start().exception(30), OperationalError)
    finally:
        server.thaw()
    assert database.answers(tries=5)


def test_the_pool_is_bounded_and_a_restart_costs_no_query_for_each_dead_connection(server, database):
    queries = [database.start("SELECT pg_backend_pid() FROM pg_sleep(0.5)") for _ in range(2 * POOL_SIZE)]
    assert 1 < len({query.result() for query in queries if not query.exception()}) <= POOL_SIZE
    server.stop()
    server.start()
    assert database.answers(tries=2)


async def test_the_server_frees_the_locks_of_a_statement_that_was_given_up(database):
    with psycopg.connect(database.url, autocommit=True) as other:
        other.execute("SELECT pg_advisory_lock(1)")
        stuck = database.start("SELECT pg_advisory_lock(2), pg_advisory_lock(1)")
        assert isinstance(stuck.exception(30), OperationalError)
        await eventually(lambda: other.execute("SELECT pg_try_advisory_lock(2)").fetchone()[0])


def test_a_command_may_take_longer_than_the_deadline(database):
    assert database.query(f"SELECT 7 FROM pg_sleep({WAIT_SECONDS + 0.3})") == 7
