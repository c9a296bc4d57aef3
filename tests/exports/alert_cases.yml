# For `promtool test rules`. Time starts at 0, and a series has a value each minute.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a restart is no outage, and a longer silence is
    interval: 1m
    input_series:
      - {series: 'up{job="skerry"}', values: 1 0 1 0 0 0}
      - {series: skerry_ray_up, values: 1 0 1 0 0 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: SkerryDown}
      - {eval_time: 1m, alertname: SkerryRayDown}
      - eval_time: 5m
        alertname: SkerryDown
        exp_alerts:
          - exp_labels: {severity: critical, job: skerry}
            exp_annotations:
              summary: Prometheus cannot scrape Skerry. Its Targets page says why; 401 or 403 means the token, which must be a viewer's.
      - eval_time: 5m
        alertname: SkerryRayDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Ray does not answer, so no job can start. Check its head."}

  - name: a server that is not among the targets is down
    interval: 1m
    promql_expr_test:
      - eval_time: 3m
        expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="SkerryDown", job="skerry"}', value: 1}

  - name: only the server's own errors count
    interval: 1m
    input_series:
      - &up {series: 'up{job="skerry"}', values: 1x200}
      - {series: 'skerry_http_server_errors_total{instance="a"}', values: 0x4 200x5}
      - {series: 'skerry_http_server_errors_total{instance="b"}', values: 0x4 4x5}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SkerryServerErrors", instance="a"}', value: 1}

  - name: a silent node is still told of after Ray has given it up
    interval: 1m
    input_series:
      - *up
      - {series: 'skerry_nodes_unreachable{block="a"}', values: 0 1 stale}
      - {series: 'skerry_nodes_unreachable{block="b"}', values: 0x20}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SkerryNodeUnreachable", block="a"}', value: 1}
      - {eval_time: 20m, expr: *firing}

  - name: a long wait is a fault only while devices of the cluster's kind are free
    interval: 1m
    input_series:
      - *up
      - {series: 'skerry_queue_longest_wait_seconds{instance="full"}', values: 0+60x90}
      - {series: 'skerry_devices{instance="full", device="cuda"}', values: 8x90}
      - {series: 'skerry_devices_free{instance="full", device="cuda"}', values: 0x90}
      - {series: 'skerry_devices_free{instance="full", device="cpu"}', values: 64x90}
      - {series: 'skerry_queue_longest_wait_seconds{instance="gpus"}', values: 0+60x90}
      - {series: 'skerry_devices{instance="gpus", device="cuda"}', values: 8x90}
      - {series: 'skerry_devices_free{instance="gpus", device="cuda"}', values: 2x90}
      - {series: 'skerry_queue_longest_wait_seconds{instance="cpus"}', values: 0+60x90}
      - {series: 'skerry_devices_free{instance="cpus", device="cpu"}', values: 2x90}
    promql_expr_test:
      - {eval_time: 70m, expr: *firing}
      - eval_time: 80m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SkerryQueueStuck", instance="gpus"}', value: 1}
          - {labels: '{alertname="SkerryQueueStuck", instance="cpus"}', value: 1}

  - name: a job that steps, or that has just been resumed, is not stalled
    interval: 1m
    input_series:
      - *up
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="well", state="running"}', values: 0x60}
      - {series: 'skerry_job_last_step_timestamp_seconds{job_id="well"}', values: 0+60x60}
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="resumed", state="running"}', values: _x50 3000x10}
      - {series: 'skerry_job_last_step_timestamp_seconds{job_id="resumed"}', values: _x50 0x10}
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="stopped", state="running"}', values: 0x60}
      - {series: 'skerry_job_last_step_timestamp_seconds{job_id="stopped"}', values: 0+60x10 600x50}
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="no-step", state="running"}', values: 0x60}
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="waits", state="recovering"}', values: 0x60}
    promql_expr_test:
      - {eval_time: 29m, expr: *firing}
      - eval_time: 55m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SkerryJobStalled", job_id="stopped", state="running"}', value: 1}
          - {labels: '{alertname="SkerryJobStalled", job_id="no-step", state="running"}', value: 1}
          - {labels: '{alertname="SkerryJobNotStarting", job_id="waits", state="recovering"}', value: 1}

  - name: old recoveries are no loop, even when the server has been away
    interval: 1m
    input_series:
      - *up
      - {series: 'skerry_job_recoveries_total{job_id="loops"}', values: 0x5 1x5 2x5 3x5}
      - {series: 'skerry_job_recoveries_total{job_id="once"}', values: 7x5 stale _x5 8x10}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SkerryJobRecoveryLoop", job_id="loops"}', value: 1}

  - name: a job that never saves is told of like one that has stopped saving
    interval: 1m
    input_series:
      - *up
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="well", state="running"}', values: 0x150}
      - {series: 'skerry_job_last_step_timestamp_seconds{job_id="well"}', values: 0+60x150}
      - {series: 'skerry_job_last_checkpoint_timestamp_seconds{job_id="well"}', values: 0+60x150}
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="once", state="running"}', values: 0x150}
      - {series: 'skerry_job_last_step_timestamp_seconds{job_id="once"}', values: 0+60x150}
      - {series: 'skerry_job_last_checkpoint_timestamp_seconds{job_id="once"}', values: _x10 600x140}
      - {series: 'skerry_job_state_since_timestamp_seconds{job_id="never", state="running"}', values: 0x150}
      - {series: 'skerry_job_last_step_timestamp_seconds{job_id="never"}', values: 0+60x150}
    promql_expr_test:
      - {eval_time: 119m, expr: *firing}
      - eval_time: 140m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SkerryJobNoRecentCheckpoint", job_id="once", state="running"}', value: 1}
          - {labels: '{alertname="SkerryJobNoRecentCheckpoint", job_id="never", state="running"}', value: 1}

  - name: a failure and a skipped update each name their job
    interval: 1m
    input_series:
      - {series: 'skerry_job_failed_timestamp_seconds{job_id="job-1", name="tide"}', values: _ 30}
      - {series: 'skerry_job_nonfinite_steps{job_id="job-2", name="reef"}', values: 0 1}
      - {series: 'skerry_job_nonfinite_steps{job_id="job-3", name="well"}', values: 0 0}
    alert_rule_test:
      - eval_time: 1m
        alertname: SkerryJobFailed
        exp_alerts:
          - exp_labels: {severity: warning, job_id: job-1, name: tide}
            exp_annotations: {summary: tide has failed. Run skerry show job-1.}
      - eval_time: 1m
        alertname: SkerryJobLossNotFinite
        exp_alerts:
          - exp_labels: {severity: warning, job_id: job-2, name: reef}
            exp_annotations: {summary: reef has skipped an update whose loss or gradient was not finite.}
