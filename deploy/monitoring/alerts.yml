# Every replica reports the whole cluster's scheduling gauges, hence `max`. Counters are each one's own.
# docs/monitoring.md says what to do about each alert.

groups:
  - name: llmflow
    rules:
      - alert: LlmflowShareNotDelivered
        # Averages, since an organisation that sends wide requests swings around its reservation.
        expr: |
          max by (pool, org) (avg_over_time(llmflow_inflight[5m]))
            < 0.8 * max by (pool, org) (avg_over_time(llmflow_reserved[5m]))
          and max by (pool, org) (min_over_time(llmflow_queue_depth[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.org }} waits in {{ $labels.pool }} while it holds under 80% of its reservation"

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

      - alert: LlmflowDown
        expr: up{job="llmflow"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus"
