global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Any router shows the whole cluster. A second target would count everything twice.
  # Give each further cluster its own job, whose name also starts with "warmfleet".
  - job_name: warmfleet
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # With API keys, put one that has role=metrics in this file:
    # authorization: {credentials_file: /etc/prometheus/warmfleet.key}
