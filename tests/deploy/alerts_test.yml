# For `promtool test rules`. Beside each series that must fire stand others that must not.

rule_files: [../../deploy/monitoring/alerts.yml]

tests:
  - name: only an owner that waits below its reservation is short of its share, once for all replicas
    interval: 1m
    input_series:
      - {series: 'llmflow_quota{pool="main", org="short", instance="a"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="short", instance="a"}', values: 5x20}
      - {series: 'llmflow_queue_depth{pool="main", org="short", instance="a"}', values: 3x20}
      - {series: 'llmflow_quota{pool="main", org="short", instance="b"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="short", instance="b"}', values: 5x20}
      - {series: 'llmflow_queue_depth{pool="main", org="short", instance="b"}', values: 3x20}
      - {series: 'llmflow_quota{pool="main", org="idle"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="idle"}', values: 1x20}
      - {series: 'llmflow_queue_depth{pool="main", org="idle"}', values: 0x20}
      - {series: 'llmflow_quota{pool="main", org="flooding"}', values: 10x20}
      - {series: 'llmflow_inflight{pool="main", org="flooding"}', values: 10x20}
      - {series: 'llmflow_queue_depth{pool="main", org="flooding"}', values: 500x20}
    alert_rule_test:
      - {alertname: LlmflowShareNotDelivered, eval_time: 4m}
      - alertname: LlmflowShareNotDelivered
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, pool: main, org: short}
            exp_annotations: {summary: short waits in main while it holds under 80% of its share}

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

  - name: a target that has left service discovery is down
    interval: 1m
    input_series:
      - {series: 'up{job="llmflow", instance="a"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: LlmflowDown, eval_time: 1m}
      - alertname: LlmflowDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: llmflow}
            exp_annotations: {summary: llmflow does not answer Prometheus}

  - name: a replica that refuses everything is reported though no request reaches it, and a blink is not
    interval: 30s
    input_series:
      - {series: 'llmflow_unavailable{instance="aside"}', values: 0 1x10}
      - {series: 'llmflow_unavailable{instance="blinked"}', values: 0 0 0 0 1 0x6}
    alert_rule_test:
      - alertname: LlmflowUnavailable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: aside}
            exp_annotations: {summary: aside refuses new requests; its /healthz says why}

  - name: the gateway's own lasting 503s are reported, and neither a burst nor a client's limit
    interval: 1m
    input_series:
      - {series: 'llmflow_denied_total{instance="a", reason="redis_unavailable"}', values: 0+60x50}
      - {series: 'llmflow_denied_total{instance="b", reason="accounting_unavailable"}', values: 0+1x50}
      - {series: 'llmflow_denied_total{instance="c", reason="redis_unavailable"}', values: 0x5 900x45}
      - {series: 'llmflow_denied_total{instance="c", reason="rate_limit_exceeded"}', values: 0+900x50}
    alert_rule_test:
      - alertname: LlmflowRefusing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, reason: redis_unavailable}
            exp_annotations: {summary: a keeps answering redis_unavailable}
          - exp_labels: {severity: critical, instance: b, reason: accounting_unavailable}
            exp_annotations: {summary: b keeps answering accounting_unavailable}

  - name: a model whose requests fail is reported beside busier ones, and under a flood of refusals
    interval: 1m
    input_series:
      - {series: 'llmflow_requests_total{model="hung", outcome="failed", status="504"}', values: 0+2x50}
      - {series: 'llmflow_requests_total{model="hung", outcome="refused", status="429"}', values: 0+900x50}
      - {series: 'llmflow_requests_total{model="cut", outcome="partial", status="502"}', values: 0+5x50}
      - {series: 'llmflow_requests_total{model="cut", outcome="completed", status="200"}', values: 0+5x50}
      - {series: 'llmflow_requests_total{model="well", outcome="failed", status="502"}', values: 0+9x50}
      - {series: 'llmflow_requests_total{model="well", outcome="completed", status="200"}', values: 0+900x50}
    alert_rule_test:
      - alertname: LlmflowRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: hung}
            exp_annotations: {summary: Over a quarter of the requests for hung fail}
          - exp_labels: {severity: critical, model: cut}
            exp_annotations: {summary: Over a quarter of the requests for cut fail}

  - name: a model that answers nobody is reported, though it is seldom asked or its clients leave first
    interval: 5m
    input_series:
      - {series: 'llmflow_requests_total{model="quiet", outcome="failed", status="504"}', values: 0 0 1 1 2 2 3}
      - {series: 'llmflow_requests_total{model="left", outcome="aborted", status="499"}', values: 0+20x6}
      - {series: 'llmflow_requests_total{model="left", outcome="completed", status="200"}', values: 0 50x5}
      - {series: 'llmflow_requests_total{model="stopped", outcome="aborted", status="499"}', values: 0+20x6}
      - {series: 'llmflow_time_to_first_token_seconds_count{model="stopped"}', values: 0+20x6}
      - {series: 'llmflow_requests_total{model="idle", outcome="completed", status="200"}', values: 7x6}
      - {series: 'llmflow_requests_total{model="idle", outcome="failed", status="502"}', values: 0 0 1x4}
    alert_rule_test:
      - alertname: LlmflowModelSilent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, model: quiet}
            exp_annotations: {summary: "quiet is being asked, and has answered nobody"}
          - exp_labels: {severity: critical, model: left}
            exp_annotations: {summary: "left is being asked, and has answered nobody"}

  - name: lasting failures of Vault are reported, and one is not
    interval: 1m
    input_series:
      - {series: 'llmflow_vault_failures_total{instance="refused"}', values: 0+6x20}
      - {series: 'llmflow_vault_failures_total{instance="once"}', values: 0 0 1x18}
    alert_rule_test:
      - alertname: LlmflowVaultFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: refused}
            exp_annotations: {summary: "refused cannot use Vault, and might not start again"}

  - name: a token is reported when its end is near and has stopped moving
    interval: 1h
    input_series:
      - {series: 'llmflow_vault_token_expiry_time{instance="ending"}', values: 500000x25}
      - {series: 'llmflow_vault_token_expiry_time{instance="renewed"}', values: 7200+3600x25}
      - {series: 'llmflow_vault_token_expiry_time{instance="young"}', values: 2764800x25}
      - {series: 'llmflow_vault_token_expiry_time{instance="endless"}', values: 0x25}
    alert_rule_test:
      - alertname: LlmflowVaultTokenEnding
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: warning, instance: ending}
            exp_annotations: {summary: The Vault token of ending ends within a week}
