# For `promtool test rules`. Each test has one run that is in trouble, beside others that only look so.
rule_files: [../../../k8s/monitoring/rules.yaml]
evaluation_interval: 1m
tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'trainer_worker_steps_total{run="stuck"}', values: 0+60x10 600x30}
      - {series: 'trainer_worker_steps_total{run="validating"}', values: 0+60x10 600x30}
      - {series: 'trainer_worker_steps_total{run="finished"}', values: 0+60x10 stale}
      - {series: 'trainer_worker_steps_total{run="new-leader"}', values: 0+60x40}
      - {series: 'trainer_steps_total{run="script"}', values: 0x40}
      - {series: 'trainer_steps_total{run="stuck"}', values: 0+60x10 600x30}
      - {series: 'trainer_steps_total{run="validating"}', values: 0+60x10 600x30}
      - {series: 'trainer_worker_validating{run="validating"}', values: 0x10 1x30}
      - {series: 'trainer_steps_total{run="finished"}', values: 0+60x10 stale}
      - {series: 'trainer_steps_total{run="new-leader",node="a"}', values: 0+60x10 600x30}
      - {series: 'trainer_steps_total{run="new-leader",node="b"}', values: 0x10 0+60x30}
    alert_rule_test:
      - {alertname: TrainingStalled, eval_time: 20m}
      - alertname: TrainingStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: stuck, severity: critical}
            exp_annotations:
              summary: stuck holds machines and does no steps
              description: "`launcher status` and `launcher logs` show what it waits for."

  - name: stale checkpoint
    interval: 1m
    input_series:
      - {series: 'trainer_run_checkpoint_interval_seconds{run="unsaved",node="a"}', values: 300x60}
      - {series: 'trainer_node_start_time_seconds{run="unsaved",node="a"}', values: 0x60}
      - {series: 'trainer_run_checkpoint_interval_seconds{run="saving",node="a"}', values: 300x60}
      - {series: 'trainer_node_start_time_seconds{run="saving",node="a"}', values: 0x60}
      - {series: 'trainer_run_checkpoint_timestamp_seconds{run="saving",node="a"}', values: 0+60x60}
      - {series: 'trainer_run_checkpoint_interval_seconds{run="hourly",node="a"}', values: 3600x60}
      - {series: 'trainer_run_checkpoint_timestamp_seconds{run="hourly",node="a"}', values: 0x60}
      - {series: 'trainer_run_checkpoint_interval_seconds{run="resumed",node="a"}', values: _x30 300x30}
      - {series: 'trainer_node_start_time_seconds{run="resumed",node="a"}', values: _x30 1800x30}
      - {series: 'trainer_run_checkpoint_timestamp_seconds{run="resumed",node="a"}', values: _x30 0x30}
    alert_rule_test:
      - {alertname: TrainingCheckpointStale, eval_time: 20m}
      - alertname: TrainingCheckpointStale
        eval_time: 40m
        exp_alerts:
          - exp_labels: {run: unsaved, severity: warning}
            exp_annotations:
              summary: unsaved has saved nothing for 40m 0s
              description: "`launcher status` shows the storage's error."

  - name: crashing workers
    interval: 1m
    input_series:
      - {series: 'trainer_crashes_total{run="crashing",kind="oom"}', values: 0x20 1 2 3x30}
      - {series: 'trainer_crashes_total{run="unlucky",kind="signal"}', values: 0x20 1x32}
      - {series: 'trainer_run_recoveries_total{run="resized",cause="joined"}', values: 0+1x52}
      - {series: 'trainer_run_recoveries_total{run="old-scars",cause="lost",node="a"}', values: 9x52}
      - {series: 'trainer_run_recoveries_total{run="old-scars",cause="lost",node="b"}', values: _x20 9x32}
    alert_rule_test:
      - alertname: TrainingCrashLoop
        eval_time: 25m
        exp_alerts: &crashing
          - exp_labels: {run: crashing, severity: critical}
            exp_annotations:
              summary: crashing has lost workers three times or more in 15 minutes
              description: "`launcher report` lists each failure with its cause."
      - {alertname: TrainingCrashLoop, eval_time: 50m}

  - name: crashes that take the endpoint with them
    interval: 1m
    input_series:
      - {series: 'trainer_run_recoveries_total{run="crashing",cause="restart",node="a"}', values: 0x20 stale}
      - {series: 'trainer_run_recoveries_total{run="crashing",cause="restart",node="b"}', values: _x24 3x5}
    alert_rule_test:
      - {alertname: TrainingCrashLoop, eval_time: 25m, exp_alerts: *crashing}

  - name: set aside
    interval: 1m
    input_series:
      - {series: 'trainer_node_start_time_seconds{run="r",node="healthy"}', values: 0x60}
      - {series: 'trainer_node_start_time_seconds{run="r",node="idle"}', values: 0x60}
      - {series: 'trainer_node_set_aside{run="r",node="idle",fault="audit"}', values: _x10 1x50}
      - {series: 'trainer_node_start_time_seconds{run="r",node="released"}', values: 0x10 stale}
      - {series: 'trainer_node_set_aside{run="r",node="released",fault="slow"}', values: _x10 1 stale}
      - {series: 'trainer_node_start_time_seconds{run="r",node="taken-back"}', values: 0x60}
      - {series: 'trainer_node_set_aside{run="r",node="taken-back",fault="start"}', values: _x10 1 stale}
    alert_rule_test:
      - {alertname: TrainingNodeSetAside, eval_time: 5m}
      - alertname: TrainingNodeSetAside
        eval_time: 20m
        exp_alerts:
          - &idle
            exp_labels: {run: r, node: idle, fault: audit, severity: warning}
            exp_annotations:
              summary: r has set idle aside for the fault `audit`
              description: "`launcher status` says why. Have its machine checked."
          - exp_labels: {run: r, node: released, fault: slow, severity: warning}
            exp_annotations:
              summary: r has set released aside for the fault `slow`
              description: "`launcher status` says why. Have its machine checked."
      - {alertname: TrainingNodeSetAside, eval_time: 50m, exp_alerts: [*idle]}

  - name: straggler
    interval: 1m
    input_series:
      - {series: 'trainer_worker_seconds_total{run="r",worker="a/0",phase="compute"}', values: 0+20x40}
      - {series: 'trainer_worker_micro_batches_total{run="r",worker="a/0"}', values: 0+100x40}
      # Twice the work in twice the time.
      - {series: 'trainer_worker_seconds_total{run="r",worker="a/1",phase="compute"}', values: 0+40x40}
      - {series: 'trainer_worker_micro_batches_total{run="r",worker="a/1"}', values: 0+200x40}
      # Its loader starves from minute 20 on.
      - {series: 'trainer_worker_seconds_total{run="r",worker="b/0",phase="compute"}', values: 0+20x40}
      - {series: 'trainer_worker_seconds_total{run="r",worker="b/0",phase="data"}', values: 0x19 0+40x20}
      - {series: 'trainer_worker_micro_batches_total{run="r",worker="b/0"}', values: 0+100x40}
      - {series: 'trainer_worker_seconds_total{run="r",worker="idle/0",phase="compute"}', values: 0+1x40}
      - {series: 'trainer_worker_micro_batches_total{run="r",worker="idle/0"}', values: 0x40}
    alert_rule_test:
      - {alertname: TrainingStraggler, eval_time: 20m}
      - alertname: TrainingStraggler
        eval_time: 38m
        exp_alerts:
          - exp_labels: {run: r, worker: b/0, severity: warning}
            exp_annotations:
              summary: b/0 is slower than the other workers of r
              description: >-
                It takes 3.0 times as long per micro-batch as the median worker.
                Unless train.balance gives it less work, the others wait for it.

  - name: throughput drop
    interval: 1m
    input_series:
      - {series: 'trainer_samples_total{run="halved"}', values: 0+600x59 36000+300x30}
      - {series: 'trainer_worker_seconds_total{run="halved",worker="a/0",phase="compute"}', values: 0+60x90}
      - {series: 'trainer_samples_total{run="validating"}', values: 0+600x59 36000+300x30}
      - series: 'trainer_worker_seconds_total{run="validating",worker="a/0",phase="compute"}'
        values: 0+60x59 3600+30x30
      - series: 'trainer_worker_seconds_total{run="validating",worker="a/0",phase="validation"}'
        values: 0x59 0+30x30
    alert_rule_test:
      - {alertname: TrainingThroughputDrop, eval_time: 60m}
      - alertname: TrainingThroughputDrop
        eval_time: 80m
        exp_alerts:
          - exp_labels: {run: halved, severity: warning}
            exp_annotations:
              summary: halved trains at under 70% of its speed of the last hour
              description: The dashboard shows whether it has fewer workers, a straggler or a starved loader.
