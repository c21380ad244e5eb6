# Alerts for servers that are scraped as the job "mindrec". docs/runbook.md says what to do about each.
# With "page", the site is losing lists or events. A "ticket" can wait for the morning.
groups:
  - name: mindrec
    rules:
      - alert: MindrecDown
        expr: up{job="mindrec"} == 0 or absent(up{job="mindrec"})
        for: 2m
        labels: {severity: page}
        annotations: {summary: A server does not answer}

      - alert: MindrecErrors
        expr: >
          sum by (job) (rate(mindrec_requests_total{status=~"5.."}[5m]))
          / sum by (job) (rate(mindrec_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: page}
        annotations: {summary: Over 2% of the requests fail}

      - alert: MindrecStoreFailing
        # Each scrape reaches one worker, and only those that have written know of a failed write.
        expr: max_over_time(mindrec_problem{kind=~"store_failed|write_failed"}[2m]) == 1
        for: 5m
        labels: {severity: page}
        annotations: {summary: The store can't be read or written}

      - alert: MindrecSlow
        expr: >
          histogram_quantile(
            0.99, sum by (job, le) (rate(mindrec_request_seconds_bucket{route="/recommend"}[5m]))
          ) > 0.25
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: Over 1% of the lists take more than 250 ms}

      - alert: MindrecOutOfDate
        expr: mindrec_problem{kind=~"behind|reload_failed"} == 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: A server lacks facts or can't load the newest version}

      - alert: MindrecWorkersDying
        expr: increase(mindrec_replaced_total[1h]) > 2.5
        labels: {severity: ticket}
        annotations: {summary: Three or more processes have died or hung within an hour}

      # All servers of a store report the same updates, so these fire once for the job.
      - alert: MindrecUpdateFailing
        expr: max by (job, task) (mindrec_update_failed) == 1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: Training keeps failing and the old version serves}

      - alert: MindrecUpdateRefused
        expr: >
          max by (job) (mindrec_update_refused) == 1 or max by (job) (mindrec_set_aside_events) > 0
        labels: {severity: ticket}
        annotations: {summary: The check objected and someone has to decide}

      - alert: MindrecFilesLeftOut
        expr: max by (job) (mindrec_files_left_out) > 0
        labels: {severity: ticket}
        annotations: {summary: A watched file is not learned}

      - alert: MindrecNotUpdating
        expr: >
          max by (job) (mindrec_update_overdue) == 1
          or max by (job) (mindrec_model_age_seconds > 2 * 86400 and mindrec_unlearned_events > 2000)
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: Events wait and nothing learns them}

      - alert: MindrecEventsStopped
        # The same hour of the last week tells a fault from a quiet night or a Sunday.
        expr: >
          sum by (job) (increase(mindrec_events_total[1h])) == 0
          and sum by (job) (increase(mindrec_events_total[1h] offset 1w)) > 50
        labels: {severity: page}
        annotations: {summary: No event has come for an hour that is usually busy}

      - alert: MindrecUnknownItems
        expr: >
          sum by (job, source) (increase(mindrec_unknown_item_ids_total[1h]))
          / (sum by (job, source) (increase(mindrec_item_ids_total[1h])) > 100) > 0.5
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: Most clicked items are not in the catalogue}

      - alert: MindrecShortLists
        expr: >
          sum by (job) (increase(mindrec_short_lists_total[1h]))
          / (sum by (job) (increase(mindrec_lists_total[1h])) > 100) > 0.5
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: The rules leave too few items for most lists}

      - alert: MindrecPlacementFaults
        expr: max by (job, placement) (mindrec_placement_faults) > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: A placement has rules that the model can't apply}
