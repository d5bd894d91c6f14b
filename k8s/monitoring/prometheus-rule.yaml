# Generated from rules.yaml by generate.py.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: elastic-launcher
spec:
  groups:
    - name: elastic-launcher
      rules:
        - alert: TrainingStalled
          # The first line keeps it to live runs of the trainer, since a user's own script counts no steps.
          expr: |
            count by (run) (trainer_worker_steps_total)
            unless sum by (run) (rate(trainer_steps_total[5m])) > 0
            unless max by (run) (max_over_time(trainer_worker_validating[5m])) > 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} holds machines and does no steps"
            description: "`launcher status` and `launcher logs` show what it waits for."

        - alert: TrainingCheckpointStale
          # Counted from the oldest node's start if that is later, as it is just after a resume.
          expr: |
            time() - max by (run) (
              trainer_run_checkpoint_timestamp_seconds or min by (run) (trainer_node_start_time_seconds)
            )
            > 600 + 2 * max by (run) (trainer_run_checkpoint_interval_seconds)
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} has saved nothing for {{ $value | humanizeDuration }}"
            description: "`launcher status` shows the storage's error."

        - alert: TrainingCrashLoop
          # A crash that takes the node's endpoint with it shows only in the run's own count.
          expr: |
            sum by (run) (increase(trainer_crashes_total[15m])) > 2.5
            or
            sum by (run) (
              max by (run, cause) (trainer_run_recoveries_total{cause=~"lost|silent|restart"})
              - min by (run, cause) (min_over_time(trainer_run_recoveries_total[15m]))
            ) > 2.5
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} has lost workers three times or more in 15 minutes"
            description: "`launcher report` lists each failure with its cause."

        - alert: TrainingNodeSetAside
          # It outlasts a node that the scheduler has released, and ends once the node is back in service.
          expr: |
            max by (run, node, fault) (last_over_time(trainer_node_set_aside[30m]))
            unless on (run, node) (trainer_node_start_time_seconds unless on (run, node) trainer_node_set_aside)
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} has set {{ $labels.node }} aside for the fault `{{ $labels.fault }}`"
            description: "`launcher status` says why. Have its machine checked."

        - record: run_worker:trainer_micro_batch_seconds:mean5m
          expr: |
            sum by (run, worker) (rate(trainer_worker_seconds_total{phase=~"data|compute"}[5m]))
            / (sum by (run, worker) (rate(trainer_worker_micro_batches_total[5m])) > 0)

        - alert: TrainingStraggler
          expr: |
            run_worker:trainer_micro_batch_seconds:mean5m
            / on (run) group_left quantile by (run) (0.5, run_worker:trainer_micro_batch_seconds:mean5m)
            > 1.25
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.worker }} is slower than the other workers of {{ $labels.run }}"
            description: >-
              It takes {{ $value | printf "%.1f" }} times as long per micro-batch as the median worker.
              Unless train.balance gives it less work, the others wait for it.

        # Per second outside validation, so that a long one is no drop.
        - record: run:trainer_samples:training_rate5m
          expr: |
            sum by (run) (rate(trainer_samples_total[5m]))
            / avg by (run) (
              sum by (run, worker) (rate(trainer_worker_seconds_total{phase!="validation"}[5m])) > 0
            )

        - alert: TrainingThroughputDrop
          expr: |
            run:trainer_samples:training_rate5m
            < 0.7 * quantile_over_time(0.5, run:trainer_samples:training_rate5m[1h] offset 10m)
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} trains at under 70% of its speed of the last hour"
            description: "The dashboard shows whether it has fewer workers, a straggler or a starved loader."
