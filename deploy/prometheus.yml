global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: mindrec
    authorization:
      credentials_file: /tmp/mindrec-key
    static_configs:
      - targets: [mindrec:8000]
