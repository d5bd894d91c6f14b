apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: elastic-launcher
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: elastic-launcher
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
