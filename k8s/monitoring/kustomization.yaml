# For a cluster that has the Prometheus Operator: kubectl apply -n monitoring -k k8s/monitoring
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pod-monitor.yaml
  - prometheus-rule.yaml
labels:
  - pairs:
      app.kubernetes.io/part-of: elastic-launcher
      # kube-prometheus-stack takes only the monitors and rules that name its Helm release.
      release: kube-prometheus-stack
generatorOptions:
  disableNameSuffixHash: true
  labels:
    grafana_dashboard: "1"  # What Grafana's sidecar looks for.
configMapGenerator:
  - name: elastic-launcher-dashboard-run
    files: [elastic-launcher-run.json=dashboards/run.json]
  - name: elastic-launcher-dashboard-runs
    files: [elastic-launcher-runs.json=dashboards/runs.json]
