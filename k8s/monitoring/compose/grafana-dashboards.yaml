apiVersion: 1
providers:
  - name: elastic-launcher
    type: file
    options: {path: /etc/dashboards}
