from tests.support.redis import clock, join, redis_server  # noqa: F401
