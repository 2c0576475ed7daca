# A working day, for `roost simulate cluster.yaml day.yaml`.
tasks:
  - {name: prepare, job: etl, resources: {CPU: 2}, count: 60, duration_s: 1200}
  - {name: sweep, job: research, resources: {CPU: 1, GPU: 0.5}, count: 24, at_s: 7200, duration_s: 1800}
  - {name: report, job: etl, resources: {CPU: 1}, count: 8, at_s: 21600, duration_s: 600}
  - {name: finetune, job: research, resources: {GPU: 4}, at_s: 14400, patience_s: 600}
groups:
  - name: train
    job: research
    bundles: [{CPU: 2, GPU: 1}, {CPU: 2, GPU: 1}]
    at_s: 14400
    duration_s: 10800
