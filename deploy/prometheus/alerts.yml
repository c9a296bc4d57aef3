# After a change: promtool test rules tests/exports/alert_cases.yml
groups:
  - name: skerry-service
    rules:
      - alert: SkerryDown
        expr: up{job="skerry"} == 0 or absent(up{job="skerry"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape Skerry. Its Targets page says why; 401 or 403 means the token, which must be a viewer's.

      - alert: SkerryRayDown
        expr: skerry_ray_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Ray does not answer, so no job can start. Check its head.

      - alert: SkerryServerErrors
        expr: increase(skerry_http_server_errors_total[10m]) >= 5
        labels: {severity: warning}
        annotations:
          summary: Requests fail in the server, or its storage is full. See its log.

      # Ray gives a silent node up after about a minute, and it then counts no more. So look back.
      - alert: SkerryNodeUnreachable
        expr: max_over_time(skerry_nodes_unreachable[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A node of block {{ $labels.block }} stopped answering. Run skerry cluster.

      # A cluster with GPUs always has free CPU slots, so they count only where there is no GPU.
      - alert: SkerryQueueStuck
        expr: |
          skerry_queue_longest_wait_seconds > 3600
          and on (instance) (
            skerry_devices_free{device="cuda"} > 0
            or (skerry_devices_free > 0 unless on (instance) skerry_devices{device="cuda"})
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A job has waited over an hour while devices are free. skerry show gives its reason.

  - name: skerry-jobs
    rules:
      - alert: SkerryJobFailed
        expr: skerry_job_failed_timestamp_seconds
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has failed. Run skerry show {{ $labels.job_id }}."

      # Timed from the state's start too, since a resumed job's last step may be days old.
      - alert: SkerryJobStalled
        expr: |
          time() - skerry_job_state_since_timestamp_seconds{state="running"} > 1800
          unless on (instance, job_id) time() - skerry_job_last_step_timestamp_seconds <= 1800
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has done no step for 30 minutes. Run skerry logs {{ $labels.job_id }}."

      - alert: SkerryJobNotStarting
        expr: time() - skerry_job_state_since_timestamp_seconds{state=~"starting|recovering"} > 1800
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has been {{ $labels.state }} for 30 minutes. Run skerry show {{ $labels.job_id }}."

      - alert: SkerryJobRecoveryLoop
        expr: increase(skerry_job_recoveries_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} keeps recovering. skerry watch {{ $labels.job_id }} gives each cause."

      - alert: SkerryJobLossNotFinite
        expr: skerry_job_nonfinite_steps > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has skipped an update whose loss or gradient was not finite."

      - alert: SkerryJobNoRecentCheckpoint
        expr: |
          time() - skerry_job_state_since_timestamp_seconds{state="running"} > 7200
          unless on (instance, job_id) time() - skerry_job_last_checkpoint_timestamp_seconds <= 7200
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has not saved for 2 hours. Check its warnings and checkpoint.every."
