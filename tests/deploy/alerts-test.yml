# For `promtool test rules`. Each series is well at first, and then goes wrong.
rule_files:
  - ../../deploy/alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="mindrec", instance="a"}', values: 1 0 1x8 0x10}
    alert_rule_test:
      - {alertname: MindrecDown, eval_time: 1m}
      - alertname: MindrecDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, job: mindrec, instance: a}
            exp_annotations: {summary: A server does not answer}

  - interval: 1m
    input_series:
      - {series: 'mindrec_requests_total{job="mindrec", status="200"}', values: 0+1000x60}
      - {series: 'mindrec_requests_total{job="mindrec", status="422"}', values: 0+100x60}
      - {series: 'mindrec_requests_total{job="mindrec", status="503"}', values: 0+5x20 105+100x30}
      - {series: 'mindrec_request_seconds_bucket{job="mindrec", route="/recommend", le="0.25"}', values: 0+1000x20 20900+900x30}
      - {series: 'mindrec_request_seconds_bucket{job="mindrec", route="/recommend", le="1.0"}', values: 0+1000x60}
      - {series: 'mindrec_request_seconds_bucket{job="mindrec", route="/recommend", le="+Inf"}', values: 0+1000x60}
    alert_rule_test:
      - {alertname: MindrecErrors, eval_time: 20m}
      - {alertname: MindrecSlow, eval_time: 30m}
      - alertname: MindrecErrors
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: page, job: mindrec}
            exp_annotations: {summary: Over 2% of the requests fail}
      - alertname: MindrecSlow
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec}
            exp_annotations: {summary: Over 1% of the lists take more than 250 ms}

  - interval: 1m
    input_series:
      # One failure heals. Later, only every other scrape reaches the worker whose writes fail.
      - {series: 'mindrec_problem{job="mindrec", kind="write_failed"}', values: 0 1 0x8 1 0 1 0 1 0 1 0 1 0 1}
      - {series: 'mindrec_problem{job="mindrec", kind="behind"}', values: 1x5 0x10 1x30}
      - {series: 'mindrec_replaced_total{job="mindrec"}', values: 0x60 1x60 1+1x5}
    alert_rule_test:
      - {alertname: MindrecStoreFailing, eval_time: 7m}
      - {alertname: MindrecOutOfDate, eval_time: 5m}
      - {alertname: MindrecWorkersDying, eval_time: 100m}
      - alertname: MindrecStoreFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: page, job: mindrec, kind: write_failed}
            exp_annotations: {summary: The store can't be read or written}
      - alertname: MindrecOutOfDate
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec, kind: behind}
            exp_annotations: {summary: A server lacks facts or can't load the newest version}
      - alertname: MindrecWorkersDying
        eval_time: 126m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec}
            exp_annotations: {summary: Three or more processes have died or hung within an hour}

  - interval: 1m
    input_series:
      - {series: 'mindrec_update_failed{job="mindrec", instance="a", task="update"}', values: 1x5 0x5 1x50}
      - {series: 'mindrec_update_failed{job="mindrec", instance="b", task="update"}', values: 1x5 0x5 1x50}
      - {series: 'mindrec_update_refused{job="mindrec", task="update"}', values: 0x10 1x10 0x40}
      - {series: 'mindrec_set_aside_events{job="mindrec"}', values: 0x10 600x30 0x20}
      - {series: 'mindrec_files_left_out{job="mindrec"}', values: 0x10 1x50}
      - {series: 'mindrec_update_overdue{job="mindrec"}', values: 0x10 1x50}
    alert_rule_test:
      - {alertname: MindrecUpdateFailing, eval_time: 35m}
      - {alertname: MindrecUpdateRefused, eval_time: 5m}
      - {alertname: MindrecUpdateRefused, eval_time: 50m}
      - {alertname: MindrecFilesLeftOut, eval_time: 5m}
      - {alertname: MindrecNotUpdating, eval_time: 20m}
      - alertname: MindrecUpdateFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec, task: update}
            exp_annotations: {summary: Training keeps failing and the old version serves}
      # The next update has passed, and the events still wait.
      - alertname: MindrecUpdateRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec}
            exp_annotations: {summary: The check objected and someone has to decide}
      - alertname: MindrecFilesLeftOut
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec}
            exp_annotations: {summary: A watched file is not learned}
      - alertname: MindrecNotUpdating
        eval_time: 50m
        exp_alerts: &not_updating
          - exp_labels: {severity: ticket, job: mindrec}
            exp_annotations: {summary: Events wait and nothing learns them}

  # A server without a trainer: an old model is fine until events pile up.
  - interval: 1m
    input_series:
      - {series: 'mindrec_model_age_seconds{job="mindrec"}', values: 500000+60x120}
      - {series: 'mindrec_unlearned_events{job="mindrec"}', values: 10x60 9000x60}
    alert_rule_test:
      - {alertname: MindrecNotUpdating, eval_time: 55m}
      - {alertname: MindrecNotUpdating, eval_time: 100m, exp_alerts: *not_updating}

  # For two hours there is too little traffic to judge by.
  - interval: 1m
    input_series:
      - {series: 'mindrec_item_ids_total{job="mindrec", source="events"}', values: 0+1x120 200+100x60}
      - {series: 'mindrec_unknown_item_ids_total{job="mindrec", source="events"}', values: 0+1x120 200+90x60}
      - {series: 'mindrec_lists_total{job="mindrec"}', values: 0+100x180}
      - {series: 'mindrec_short_lists_total{job="mindrec"}', values: 0+10x120 1300+100x60}
    alert_rule_test:
      - {alertname: MindrecUnknownItems, eval_time: 110m}
      - {alertname: MindrecShortLists, eval_time: 110m}
      - alertname: MindrecUnknownItems
        eval_time: 150m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec, source: events}
            exp_annotations: {summary: Most clicked items are not in the catalogue}
      - alertname: MindrecShortLists
        eval_time: 175m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec}
            exp_annotations: {summary: The rules leave too few items for most lists}

  - interval: 1m
    input_series:
      - {series: 'mindrec_placement_faults{job="mindrec", placement="home"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: MindrecPlacementFaults, eval_time: 12m}
      - alertname: MindrecPlacementFaults
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket, job: mindrec, placement: home}
            exp_annotations: {summary: A placement has rules that the model can't apply}
