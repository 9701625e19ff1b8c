# Test with: promtool test rules deploy/prometheus/alerts.test.yml
# Each job is taken for the proxies of one database.
groups:
  - name: idempotency-proxy
    rules:
      # Every proxy reports the whole database's doubt, so these gauges take max, never sum.
      # A probe frees an unpaid key only after `deadline` plus `absent_after`, which is 15 minutes
      # with the default `deadline: 5m` and `absent_after: 10m`. Keep this threshold above your own
      # sum, or it calls a person for a doubt that the probe is about to settle.
      - alert: IdempotencyPaymentInDoubt
        expr: max by (job) (idempotency_in_doubt_oldest_seconds) > 20 * 60
        labels: {severity: warning}
        annotations:
          summary: A payment has been in doubt for {{ $value | humanizeDuration }}. Settle it.
          runbook: docs/runbook.md#a-payment-is-in-doubt

      # One proxy counts each doubt. One that has just started may count its predecessor's doubts
      # before its first scrape, which increase() would miss, so its whole count is taken.
      - alert: IdempotencyBurstOfDoubts
        expr: |
          sum by (job, route) (
            (idempotency_doubts_opened_total
              and on (job, instance) (time() - process_start_time_seconds < 5 * 60))
            or increase(idempotency_doubts_opened_total[5m])
          ) >= 10
        labels: {severity: critical}
        annotations:
          summary: Ten or more payments on {{ $labels.route }} fell into doubt within five minutes.
          runbook: docs/runbook.md#a-payment-is-in-doubt

      - alert: IdempotencyLateSuccess
        expr: sum by (job) (increase(idempotency_late_successes_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: A payment succeeded after its key was released. Look for a second charge.
          runbook: docs/runbook.md#a-late-success

      - alert: IdempotencyHistoryLost
        expr: sum by (job) (increase(idempotency_history_losses_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: The database lost commits. Keys were put back as doubts, and payments may be paused.
          runbook: docs/runbook.md#the-database-lost-commits

      - alert: IdempotencyDatabaseDown
        expr: count by (job) (idempotency_database_up == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database does not answer {{ $value }} of the proxies. They refuse payments.
          runbook: docs/runbook.md#payments-are-refused

      # This also catches a database that reads but cannot commit, as when its standby is gone.
      - alert: IdempotencyRefusingPayments
        expr: |
          sum by (job, outcome) (rate(idempotency_requests_total{
            outcome=~"database_unavailable|overloaded|authorizer_unavailable"}[5m]))
          / on (job) group_left
          sum by (job) (rate(idempotency_requests_total{outcome!="passthrough", route!="none"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of guarded requests get {{ $labels.outcome }}."
          runbook: docs/runbook.md#payments-are-refused

      # On a shadow route, and on none, an answered request counts as passthrough.
      - alert: IdempotencyBackendFailing
        expr: |
          sum by (job, route) (rate(idempotency_requests_total{outcome=~"upstream_.+"}[5m]))
          /
          sum by (job, route) (rate(idempotency_requests_total{
            outcome=~"upstream_.+|forwarded|passthrough"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} on {{ $labels.route }} get no backend answer."
          runbook: docs/runbook.md#the-backend-is-failing

      - alert: IdempotencyConfigRefused
        expr: count by (job) (idempotency_config_last_reload_successful == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The configuration file was refused, and would stop the next start. See the log.
          runbook: docs/configuration.md#reloading

      - alert: IdempotencyWorkerDied
        expr: sum by (job) (increase(idempotency_worker_restarts_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker died, and its open payments go into doubt. Check the memory limit.
          runbook: docs/runbook.md#a-proxy-or-a-worker-died

      - alert: IdempotencyShedding
        expr: sum by (job, reason) (rate(idempotency_shed_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} requests a second are shed: {{ $labels.reason }}."
          runbook: docs/runbook.md#requests-are-shed

      - alert: IdempotencyClockStepped
        expr: sum by (job) (increase(idempotency_clock_steps_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The database's clock stepped. Check its time synchronisation.
          runbook: docs/runbook.md#the-database-clock-stepped

      - alert: IdempotencyProbeControlFailing
        expr: max by (job, route) (idempotency_probe_control_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The probe of {{ $labels.route }} misses a real payment, or finds a decoy.
          runbook: docs/runbook.md#a-probe-fails-its-control

      - alert: IdempotencyEventsUndelivered
        expr: max by (job) (min_over_time(idempotency_events_pending[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: At least {{ $value }} events wait to be delivered.
          runbook: docs/runbook.md#events-are-not-delivered

      - alert: IdempotencyLogLinesDropped
        expr: sum by (job) (increase(idempotency_log_dropped_lines_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Log lines were dropped. Check whatever reads the log.
          runbook: docs/runbook.md#log-lines-are-dropped

      - alert: IdempotencyCallerChanged
        expr: |
          sum by (job, route) (increase(idempotency_requests_total{outcome="caller_changed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Retries on {{ $labels.route }} seem to come from another caller, and get 409.
          runbook: docs/runbook.md#callers-change-credentials

      - alert: IdempotencyTokensRefused
        expr: |
          sum by (job, route) (rate(idempotency_requests_total{outcome="token_invalid"}[5m]))
          /
          sum by (job, route) (rate(idempotency_requests_total{outcome!="passthrough"}[5m]))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} on {{ $labels.route }} get token_invalid."
          runbook: docs/runbook.md#tokens-are-refused

      # A proxy is any target that has had this gauge in the last day, whatever its job is called.
      - alert: IdempotencyProxyDown
        expr: |
          (up == 0 and last_over_time(idempotency_database_up[1d]))
          or on () absent(idempotency_database_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A proxy cannot be scraped, or none is known to Prometheus.
          runbook: docs/runbook.md#a-proxy-or-a-worker-died
