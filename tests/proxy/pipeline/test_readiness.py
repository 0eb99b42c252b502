from prometheus_client import CollectorRegistry

from proxy.pipeline import readiness


async def test_the_gauge_follows_what_healthz_would_say():
    problems, registry = [None, "Redis cannot be reached"], CollectorRegistry()
    job = readiness.job(problems.pop, registry)
    for expected in (1, 0):
        await job.run_once()
        assert registry.get_sample_value("llmflow_unavailable") == expected
