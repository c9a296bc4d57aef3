apiVersion: 1

providers:
  - name: Skerry
    type: file
    options:
      path: /etc/grafana/dashboards
