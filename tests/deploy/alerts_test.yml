# For `promtool test rules`. Beside each series that must fire stand others that must not.

rule_files: [../../deploy/monitoring/alerts.yml]

tests:
  - name: only an owner that waits below its reservation is short of its share, once for all replicas
    interval: 1m
    input_series:
      - {series: 'llmflow_reserved{pool="main", org="short", instance="a"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="short", instance="a"}', values: 5x20}
      - {series: 'llmflow_queue_depth{pool="main", org="short", instance="a"}', values: 3x20}
      - {series: 'llmflow_reserved{pool="main", org="short", instance="b"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="short", instance="b"}', values: 5x20}
      - {series: 'llmflow_queue_depth{pool="main", org="short", instance="b"}', values: 3x20}
      - {series: 'llmflow_reserved{pool="main", org="idle"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="idle"}', values: 1x20}
      - {series: 'llmflow_queue_depth{pool="main", org="idle"}', values: 0x20}
      - {series: 'llmflow_reserved{pool="main", org="flooding"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="flooding"}', values: 10x20}
      - {series: 'llmflow_queue_depth{pool="main", org="flooding"}', values: 500x20}
    alert_rule_test:
      - {alertname: LlmflowShareNotDelivered, eval_time: 4m}
      - alertname: LlmflowShareNotDelivered
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, pool: main, org: short}
            exp_annotations: {summary: short waits in main while it holds under 80% of its reservation}

  - name: one request in ten waits too long, but not one in a hundred
    interval: 1m
    input_series:
      - {series: 'llmflow_queue_wait_seconds_bucket{pool="main", org="slow", le="30.0"}', values: 0+90x20}
      - {series: 'llmflow_queue_wait_seconds_bucket{pool="main", org="slow", le="60.0"}', values: 0+100x20}
      - {series: 'llmflow_queue_wait_seconds_bucket{pool="main", org="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'llmflow_queue_wait_seconds_bucket{pool="main", org="quick", le="30.0"}', values: 0+99x20}
      - {series: 'llmflow_queue_wait_seconds_bucket{pool="main", org="quick", le="60.0"}', values: 0+100x20}
      - {series: 'llmflow_queue_wait_seconds_bucket{pool="main", org="quick", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: LlmflowQueueWaitHigh, eval_time: 9m}
      - alertname: LlmflowQueueWaitHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, pool: main, org: slow}
            exp_annotations: {summary: Over 5% of the requests of slow wait more than 30 s in main}

  - name: a breaker that keeps failing its trials is open, and one that soon closed is not
    interval: 30s
    input_series:
      - series: llmflow_upstream_breaker_state{pool="main", upstream="gpu1", base_url="http://gpu1.example", state="open"}
        values: 1 1 0 1 1 1 0 1 1 1
      - series: llmflow_upstream_breaker_state{pool="main", upstream="gpu2", base_url="http://gpu2.example", state="open"}
        values: 1 1 0x8
      - series: llmflow_upstream_breaker_state{pool="main", upstream="gpu3", base_url="http://gpu3.example", state="closed"}
        values: 1x10
    alert_rule_test:
      - alertname: LlmflowBreakerOpen
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, pool: main, upstream: gpu1, base_url: "http://gpu1.example"}
            exp_annotations: {summary: "http://gpu1.example is out of service in main"}

  - name: a long spool is a backlog, and so is a short one that cannot be stored
    interval: 1m
    input_series:
      - {series: 'llmflow_accounting_queue_length{instance="behind"}', values: 2000x10}
      - {series: 'llmflow_accounting_failed_total{instance="behind"}', values: 0x10}
      - {series: 'llmflow_accounting_queue_length{instance="stuck"}', values: 3x10}
      - {series: 'llmflow_accounting_failed_total{instance="stuck"}', values: 0+240x10}
      - {series: 'llmflow_accounting_queue_length{instance="busy"}', values: 200x10}
      - {series: 'llmflow_accounting_failed_total{instance="busy"}', values: 7x10}
    alert_rule_test:
      - alertname: LlmflowSpoolBacklog
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: behind}
            exp_annotations: {summary: Usage records on behind are not reaching the database}
          - exp_labels: {severity: warning, instance: stuck}
            exp_annotations: {summary: Usage records on stuck are not reaching the database}

  - name: one dropped record is reported, for a while
    interval: 1m
    input_series:
      - {series: 'llmflow_accounting_dropped_total{instance="a"}', values: 0 0 1x30}
    alert_rule_test:
      - alertname: LlmflowRecordsDropped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The disk of a refused usage records}
      - {alertname: LlmflowRecordsDropped, eval_time: 20m}

  - name: each replica is stale or down by itself
    interval: 1m
    input_series:
      - {series: 'llmflow_budgets_stale{instance="a"}', values: 1x5}
      - {series: 'llmflow_budgets_stale{instance="b"}', values: 0x5}
      - {series: 'up{job="llmflow", instance="a"}', values: 1x5}
      - {series: 'up{job="llmflow", instance="c"}', values: 0x5}
      - {series: 'up{job="other", instance="d"}', values: 0x5}
    alert_rule_test:
      - alertname: LlmflowBudgetsStale
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot read the budgets, and refuses requests"}
      - alertname: LlmflowDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: llmflow, instance: c}
            exp_annotations: {summary: c does not answer Prometheus}
