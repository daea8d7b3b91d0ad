# Each alert is about one model of one job. It covers the jobs whose names start with "warmfleet",
# which keeps out vLLM's servers, whose metrics have the same names. Narrow `model_name` to choose.
groups:
  - name: warmfleet
    rules:
      - alert: WarmfleetDown
        expr: up{job=~"warmfleet.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router answers.
          description: "{{ $labels.instance }} in {{ $labels.job }}"
      - alert: WarmfleetHasNoWorkers
        expr: warmfleet:workers{job=~"warmfleet.*", model_name=~".+"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The routers reach no worker.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
      - alert: WarmfleetRedisDown
        expr: warmfleet:ledger_stale{job=~"warmfleet.*", model_name=~".+"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Redis does not answer, so hit rates may fall.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
      - alert: WarmfleetRejecting
        expr: rate(warmfleet:rejected_requests_total{job=~"warmfleet.*", model_name=~".+"}[5m])
          > 0.01 * rate(warmfleet:requests_total{job=~"warmfleet.*", model_name=~".+"}[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are refused. Add workers.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
      - alert: WarmfleetRefusingCallers
        expr: rate(warmfleet:refused_requests_total{job=~"warmfleet.*", model_name=~".+"}[5m])
          > ignoring(status) group_left 0.2 * rate(warmfleet:requests_total{job=~"warmfleet.*", model_name=~".+"}[5m]) + 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Many requests get a {{ $labels.status }}. The dashboard says whose.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
      - alert: WarmfleetWorkersFailing
        expr: increase(warmfleet:failovers_total{job=~"warmfleet.*", model_name=~".+"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their workers.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
      - alert: WarmfleetCacheTooSmall
        expr: rate(warmfleet:prompt_tokens_by_source_total{job=~"warmfleet.*", model_name=~".+", source="evicted"}[30m])
          > ignoring(source) 0.2 * rate(vllm:prompt_tokens_total{job=~"warmfleet.*", model_name=~".+"}[30m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over 20% of prompt tokens had been evicted. Add cache.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
      - alert: WarmfleetSlowFirstToken
        expr: histogram_quantile(0.99,
          rate(vllm:time_to_first_token_seconds_bucket{job=~"warmfleet.*", model_name=~".+"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred waits over 10 s for its first token.
          description: "{{ $labels.model_name }} in {{ $labels.job }}"
