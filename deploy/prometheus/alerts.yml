# Alerts for work that is stuck, and for faults that will make it so.
groups:
  - name: roost-work
    rules:
      - alert: RoostWorkCanNeverRun
        # A missed scrape, as in a failover, must not start the wait again.
        expr: last_over_time(roost_waiting{outlook="never"}[1m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Work can never run as the cluster is set up: {{ $labels.reason }}"
          description: "The dashboard shows the work and the fix, as does `roost why` (for Ray, add `--ray ADDRESS`)."

      - alert: RoostWorkIsStuck
        # Five of the last ten minutes, since each retry of a failing launch is `coming` for a while.
        expr: sum_over_time((roost_waiting{outlook="stuck"} > bool 0)[10m:15s]) > 20
        labels: {severity: critical}
        annotations:
          summary: "Work is stuck: {{ $labels.reason }}"
          description: "The dashboard shows the work and the fix, as does `roost why` (for Ray, add `--ray ADDRESS`)."

      - alert: RoostWorkIsSlowToStart
        # Launches that hang go from `coming` to `stuck` and back. The age leaves out a busy
        # cluster, in which something new is always starting.
        expr: |
          max without (outlook)
            (last_over_time(roost_oldest_waiting_seconds{outlook=~"coming|stuck"}[1m])) > 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "For over 15 minutes, work that is not queued has failed to start"
          description: "The dashboard shows what it waits for, as does `roost why` (for Ray, add `--ray ADDRESS`)."

      - alert: RoostQueueIsNotMoving
        # Tasks reuse leases, so a backlog can shrink while nothing is placed. `resets` counts falls.
        expr: |
          roost_oldest_waiting_seconds{outlook="queued"} > 3600
          and on (job, instance)
          resets(sum by (job, instance) (roost_waiting{outlook="queued"})[1h:1m]) == 0
          and on (job, instance)
          sum by (job, instance) (increase(roost_placement_seconds_count[1h])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work has been queued for an hour, in which the queue has not moved"
          description: "The dashboard shows what holds the resources, as does `roost why` (for Ray, add `--ray ADDRESS`)."

      - alert: RoostLaunchesFail
        expr: increase(roost_launch_failures_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Launches of {{ $labels.node_type }} keep failing"
          description: "The dashboard shows the provider's error, as does `roost status` on a Roost cluster."

      - alert: RoostGpusAreLeftIdle
        # The metric itself counts only GPUs that have been idle for five minutes.
        expr: last_over_time(roost_idle_held_gpus[1m]) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "For half an hour, work on {{ $labels.node_type }} has held GPUs and left them idle"
          description: "Run `roost status` for the holders, and `roost stack` for where each one is."

  - name: roost-control-plane
    rules:
      - alert: RoostClusterIsDown
        expr: roost_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The cluster does not answer, so no work is placed"
          description: "The dashboard says what is away, as does `roost status` on a Roost cluster."

      - alert: RoostScrapesFail
        expr: up{job="roost"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The dashboard cannot be scraped, so no other alert can fire"
          description: "Check that it runs, and that the credentials file has the present key."

      - alert: RoostAutoscalerIsDown
        # Work that needs a launch is `stuck`. With no such work, only the bill shows it.
        expr: |
          roost_services{role="autoscaler"} == 0
          and on (job, instance) sum by (job, instance) (roost_instances) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No autoscaler runs, so idle instances are not stopped"
          description: "Start it again. Its own log says why it ended."

      - alert: RoostFollowerLags
        expr: roost_follower_lag_seconds > 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} is behind the log"
          description: "Scaling or a failover will be late. Check its CPU and its way to Redis."

      - alert: RoostAppendsAreSlow
        expr: histogram_quantile(0.9, rate(roost_append_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis is slow to store the log, which delays every placement"
          description: "Check the disk under Redis."
