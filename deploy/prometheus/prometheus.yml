# Scrapes one Roost cluster through its dashboard. docs/operating/monitoring.md has the steps.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # alerts.yml knows the job by this name.
  - job_name: roost
    authorization:
      type: Bearer
      # Holds the dashboard's read-only key, or the cluster's token. It is beside this file.
      credentials_file: roost-key
    static_configs:
      # One dashboard for each cluster: a second would repeat the same series.
      - targets: ["127.0.0.1:8265"]
