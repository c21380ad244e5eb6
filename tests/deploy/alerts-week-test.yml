# Apart from the others, since evaluating a week minute by minute is slow.
rule_files:
  - ../../deploy/alerts.yml
evaluation_interval: 30m

tests:
  # Two quiet hours, and then two busy ones. A week later, all four are quiet.
  - interval: 10m
    input_series:
      - {series: 'mindrec_events_total{job="mindrec"}', values: 0x12 100+100x11 1200x1020}
    alert_rule_test:
      - {alertname: MindrecEventsStopped, eval_time: 169h30m}
      - alertname: MindrecEventsStopped
        eval_time: 171h30m
        exp_alerts:
          - exp_labels: {severity: page, job: mindrec}
            exp_annotations: {summary: No event has come for an hour that is usually busy}
