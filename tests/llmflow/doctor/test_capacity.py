from llmflow.doctor.engines import check_engines
from llmflow.doctor.findings import Verdict


def test_a_pool_that_waits_for_servers_to_join_is_well_and_one_without_a_model_is_not(configure, joinable):
    findings = list(check_engines(configure('pool "main" {}', 'pool "spare" {}', joinable())))
    main, spare = findings[-2:]
    assert (main.verdict, spare.verdict) == (Verdict.OK, Verdict.WARNING)
    assert "follows its servers" in main.message
