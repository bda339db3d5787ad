# prometheus --config.file deploy/prometheus/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  # One target for each deployment: any /metrics speaks for all its ranks and ingress replicas.
  - job_name: moray
    static_configs:
      - targets: ["127.0.0.1:8000"]
