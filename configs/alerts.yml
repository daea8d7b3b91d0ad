groups:
  - name: warmfleet
    rules:
      - alert: WarmfleetDown
        expr: up{job="warmfleet"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router answers.
      - alert: WarmfleetHasNoWorkers
        expr: warmfleet:workers == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The routers reach no worker.
      - alert: WarmfleetRedisDown
        expr: warmfleet:ledger_stale == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Redis does not answer, so hit rates may fall.
      - alert: WarmfleetRejecting
        expr: rate(warmfleet:rejected_requests_total[5m]) > 0.01 * rate(warmfleet:requests_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are refused. Add workers.
      - alert: WarmfleetWorkersFailing
        expr: increase(warmfleet:failovers_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their workers.
      - alert: WarmfleetCacheTooSmall
        expr: rate(warmfleet:prompt_tokens_by_source_total{source="evicted"}[30m])
          > ignoring(source) 0.2 * rate(vllm:prompt_tokens_total[30m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over 20% of prompt tokens had been evicted. Add cache.
      - alert: WarmfleetSlowFirstToken
        expr: histogram_quantile(0.99, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred waits over 10 s for its first token.
