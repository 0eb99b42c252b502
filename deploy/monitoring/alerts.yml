# Every replica reports the whole cluster's scheduling gauges, hence `max`. Counters are each one's own.
# docs/reference/monitoring.md says what to do about each alert.

groups:
  - name: llmflow
    rules:
      - alert: LlmflowShareNotDelivered
        # Averages, since an organisation that sends wide requests swings around its quota.
        # Whole slots, since scrapes are too few to measure a part of one.
        expr: |
          max by (pool, org) (avg_over_time(llmflow_inflight[5m]))
            < 0.8 * floor(max by (pool, org) (avg_over_time(llmflow_quota[5m])))
          and max by (pool, org) (min_over_time(llmflow_queue_depth[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.org }} waits in {{ $labels.pool }} while it holds under 80% of its share"

      - alert: LlmflowQueueWaitHigh
        expr: |
          histogram_quantile(0.95, sum by (pool, org, le) (rate(llmflow_queue_wait_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests of {{ $labels.org }} wait more than 30 s in {{ $labels.pool }}"

      - alert: LlmflowBreakerOpen
        # Over a minute, so that a trial which fails does not restart the count.
        expr: |
          max by (pool, upstream, base_url) (max_over_time(llmflow_upstream_breaker_state{state="open"}[1m])) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.base_url }} is out of service in {{ $labels.pool }}"

      - alert: LlmflowSpoolBacklog
        # A quiet gateway would take days to gather a thousand records.
        expr: |
          llmflow_accounting_queue_length > 1000
          or llmflow_accounting_queue_length > 0 and rate(llmflow_accounting_failed_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Usage records on {{ $labels.instance }} are not reaching the database"

      - alert: LlmflowRecordsDropped
        expr: increase(llmflow_accounting_dropped_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} refused usage records"

      - alert: LlmflowBudgetsStale
        expr: llmflow_budgets_stale == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the budgets, and refuses requests"

      - alert: LlmflowUnavailable
        # Needs no requests, which a load balancer has stopped sending. An average, since it may flap.
        expr: avg_over_time(llmflow_unavailable[2m]) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses new requests; its /healthz says why"

      - alert: LlmflowRefusing
        # The wait is longer than the window, so that one short burst is no alert.
        expr: |
          sum by (instance, reason) (rate(llmflow_denied_total{reason=~".+_unavailable|internal_error"}[5m])) > 0
        for: 7m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps answering {{ $labels.reason }}"

      - alert: LlmflowRequestsFailing
        # Clients' own mistakes and limits are left out, so that a flood of them hides nothing.
        expr: |
          sum by (model) (
            rate(llmflow_requests_total{status=~"5.."}[5m]) or rate(llmflow_requests_total{outcome="partial"}[5m])
          ) > 0.25 * sum by (model) (rate(llmflow_requests_total{status!~"4.."}[5m]))
        for: 7m
        labels: {severity: critical}
        annotations:
          summary: "Over a quarter of the requests for {{ $labels.model }} fail"

      - alert: LlmflowModelSilent
        # For a quiet model, and for a hung server whose clients give up before the gateway does.
        expr: |
          sum by (model) (
            increase(llmflow_requests_total{status=~"5.."}[1h]) or increase(llmflow_requests_total{outcome="aborted"}[1h])
          ) >= 2
          unless sum by (model) (increase(llmflow_requests_total{outcome="completed"}[1h])) > 0
          unless sum by (model) (increase(llmflow_time_to_first_token_seconds_count[1h])) > 0
          or sum by (model) (increase(llmflow_requests_total{outcome="aborted"}[10m])) >= 5
          unless sum by (model) (increase(llmflow_requests_total{outcome="completed"}[10m])) > 0
          unless sum by (model) (increase(llmflow_time_to_first_token_seconds_count[10m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is being asked, and has answered nobody"

      - alert: LlmflowVaultFailing
        expr: increase(llmflow_vault_failures_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use Vault, and might not start again"

      - alert: LlmflowVaultTokenEnding
        # A token that is being renewed or replaced has moved its end during the last day.
        expr: |
          0 < llmflow_vault_token_expiry_time < time() + 7 * 86400
          and llmflow_vault_token_expiry_time - llmflow_vault_token_expiry_time offset 1d < 600
        labels: {severity: warning}
        annotations:
          summary: "The Vault token of {{ $labels.instance }} ends within a week"

      - alert: LlmflowDown
        # A target that service discovery has dropped has no `up` at all.
        expr: up{job="llmflow"} == 0 or absent(up{job="llmflow"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.instance "llmflow" }} does not answer Prometheus'
