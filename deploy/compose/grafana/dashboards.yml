apiVersion: 1
providers:
  - name: llmflow
    type: file
    options:
      path: /etc/grafana/dashboards
