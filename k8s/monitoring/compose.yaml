# Prometheus and Grafana for one box, beside `launcher monitor`. Grafana is at http://localhost:3000.
# Both share the host's network, since local runs listen on loopback, and both listen only there themselves.
name: elastic-launcher-monitoring
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./rules.yaml:/etc/rules.yaml:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/runs.json
    volumes:
      - ./compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/elastic-launcher.yaml:ro
      - ./dashboards:/etc/dashboards:ro
volumes:
  prometheus:
