http_options:
  host: 0.0.0.0
  port: 8000

# Serve's fast path. These take effect only when Serve first starts on a cluster.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      # HAProxy would log each path to syslog, and a stored response's id is its key.
      RAY_SERVE_HAPROXY_LOG_TARGET: /dev/null
      # HAProxy reloads when a router comes or goes, and cuts open replies this long after. It is
      # the highest request_timeout_s. A router's port would else be held back for as long.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "1000000"
      RAY_SERVE_PORT_QUARANTINE_S: "150"
      # As many connections as the limit on open files allows, and silent ones are dropped. Serve
      # has no switch for the last two settings, so they follow its `balance` in HAProxy's config.
      RAY_SERVE_HAPROXY_MAXCONN: "0"
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "150"
      RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: |
        leastconn
        timeout http-request 10s
        global
        fd-hard-limit 65536
      # A cold or busy machine starts slowly, and Serve would give up on its proxy.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"

applications:
  - name: warmfleet
    import_path: warmfleet.cluster.application:build
    # Any flag of `warmfleet serve`. Secrets stay in each node's environment.
    args:
      model: Qwen/Qwen3-4B-Instruct-2507
      device: cuda
      # tensor_parallel_size: 2  # Each worker then takes two GPUs of one node.
      workers: 2
      max_workers: 8
      routers: 2
      redis: redis://{head}:6380
