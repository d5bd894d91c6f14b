global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [../rules.yaml]
scrape_configs:
  - job_name: elastic-launcher
    http_sd_configs:
      - url: http://127.0.0.1:9399/targets  # launcher monitor
        refresh_interval: 5s
