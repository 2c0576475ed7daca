# promtool test rules alerts.test.yml
# tests/infra/prometheus runs this, and also tries the rules on virtual clusters.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: a quiet cluster raises nothing
    interval: 30s
    input_series:
      - {series: 'roost_up', values: 1x10 0 1x200}
      - {series: 'roost_waiting{outlook="never",reason="NO_NODE_TYPE"}', values: 0x200}
      - {series: 'roost_oldest_waiting_seconds{outlook="queued"}', values: 0+30x200}
      - {series: 'roost_waiting{outlook="queued",reason="BUSY"}', values: 1x200}
      - {series: 'roost_placement_seconds_count{kind="task"}', values: 0+1x200}
      # Something is always starting, and never for long.
      - {series: 'roost_oldest_waiting_seconds{outlook="coming"}', values: 20x200}
      # Its nodes were joined by hand.
      - {series: 'roost_services{role="autoscaler"}', values: 0x200}
      - {series: 'roost_instances{node_type="w",state="RUNNING"}', values: 0x200}
      - {series: 'roost_launch_failures_total{node_type="w"}', values: 0x10 1x190}
      # A trainer loads its data for a quarter of an hour.
      - {series: 'roost_idle_held_gpus{node_type="w"}', values: 0x10 8x20 0x170}
      - {series: 'roost_append_seconds_bucket{le="0.25"}', values: 0+9x200}
      - {series: 'roost_append_seconds_bucket{le="+Inf"}', values: 0+9x200}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: []}

  - name: stuck work is told of on time, though a scrape is missed
    interval: 30s
    input_series:
      - {series: 'roost_waiting{outlook="stuck",reason="DEADLOCK"}', values: 2x5 stale 2x20}
    alert_rule_test:
      - {alertname: RoostWorkIsStuck, eval_time: 4m, exp_alerts: []}
      - alertname: RoostWorkIsStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, outlook: stuck, reason: DEADLOCK}
            exp_annotations:
              summary: "Work is stuck: DEADLOCK"
              description: "The dashboard shows the work and the fix, as does `roost why` (for Ray, add `--ray ADDRESS`)."

  - name: each fault raises its alert
    interval: 30s
    input_series:
      - {series: 'roost_up', values: 0x200}
      - {series: 'up{job="roost"}', values: 0x200}
      - {series: 'roost_waiting{outlook="never",reason="NO_NODE_TYPE"}', values: 1x200}
      - {series: 'roost_oldest_waiting_seconds{outlook="coming"}', values: 0+30x200}
      - {series: 'roost_oldest_waiting_seconds{outlook="queued"}', values: 0+30x200}
      - {series: 'roost_waiting{outlook="queued",reason="BUSY"}', values: 1+1x200}
      - {series: 'roost_placement_seconds_count{kind="task"}', values: 7x200}
      - {series: 'roost_services{role="autoscaler"}', values: 0x200}
      - {series: 'roost_instances{node_type="w",state="RUNNING"}', values: 1x200}
      - {series: 'roost_launch_failures_total{node_type="w"}', values: 0+1x200}
      - {series: 'roost_idle_held_gpus{node_type="w"}', values: 0.5x200}
      - {series: 'roost_follower_lag_seconds{role="gcs"}', values: 60x200}
      - {series: 'roost_append_seconds_bucket{le="0.25"}', values: 0x200}
      - {series: 'roost_append_seconds_bucket{le="1.0"}', values: 0+9x200}
      - {series: 'roost_append_seconds_bucket{le="+Inf"}', values: 0+9x200}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="RoostWorkCanNeverRun"}', value: 1}
          - {labels: '{alertname="RoostWorkIsSlowToStart"}', value: 1}
          - {labels: '{alertname="RoostQueueIsNotMoving"}', value: 1}
          - {labels: '{alertname="RoostLaunchesFail"}', value: 1}
          - {labels: '{alertname="RoostGpusAreLeftIdle"}', value: 1}
          - {labels: '{alertname="RoostClusterIsDown"}', value: 1}
          - {labels: '{alertname="RoostScrapesFail"}', value: 1}
          - {labels: '{alertname="RoostAutoscalerIsDown"}', value: 1}
          - {labels: '{alertname="RoostFollowerLags"}', value: 1}
          - {labels: '{alertname="RoostAppendsAreSlow"}', value: 1}
