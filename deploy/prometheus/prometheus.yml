# Scrapes one Skerry server. docs/monitoring.md lists the metrics and the alerts.
global:
  scrape_interval: 15s
  scrape_timeout: 10s # a scrape waits up to 5 s for a Ray that is silent
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: skerry # SkerryDown and the dashboard look for this name
    authorization:
      credentials_file: /run/secrets/skerry_token # from `skerry token create prometheus --viewer`
    static_configs:
      - targets: ["skerry:8470"]
