# Each alert is checked while it must be silent, and when it must fire.
rule_files: [alerts.yml]

tests:
  - name: two proxies report one doubt, and their ages are not added up
    interval: 1m
    input_series:
      - {series: 'idempotency_in_doubt_oldest_seconds{job="p", instance="a"}', values: 0+60x25 0}
      - {series: 'idempotency_in_doubt_oldest_seconds{job="p", instance="b"}', values: 0+60x25 0}
    alert_rule_test:
      - {alertname: IdempotencyPaymentInDoubt, eval_time: 19m}
      - alertname: IdempotencyPaymentInDoubt
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: A payment has been in doubt for 25m 0s. Settle it.
              runbook: docs/runbook.md#a-payment-is-in-doubt
      - {alertname: IdempotencyPaymentInDoubt, eval_time: 26m}

  - name: a burst of doubts fires at the next scrape, summed over the proxies, and a trickle does not
    interval: 1m
    input_series:
      - {series: 'idempotency_doubts_opened_total{job="p", instance="a", route="pay"}', values: 50x10 56x10}
      - {series: 'idempotency_doubts_opened_total{job="p", instance="b", route="pay"}', values: 0x10 6x10}
      - {series: 'idempotency_doubts_opened_total{job="p", instance="b", route="refund"}', values: 0+1x21}
    alert_rule_test:
      - {alertname: IdempotencyBurstOfDoubts, eval_time: 10m}
      - alertname: IdempotencyBurstOfDoubts
        eval_time: 11m
        exp_alerts: &burst
          - exp_labels: {job: p, route: pay, severity: critical}
            exp_annotations:
              summary: Ten or more payments on pay fell into doubt within five minutes.
              runbook: docs/runbook.md#a-payment-is-in-doubt
      - {alertname: IdempotencyBurstOfDoubts, eval_time: 18m}

  - name: a new proxy counts a crashed one's doubts before its first scrape
    interval: 1m
    input_series:
      - {series: 'idempotency_doubts_opened_total{job="p", instance="new", route="pay"}', values: _x10 441x10}
      - {series: 'process_start_time_seconds{job="p", instance="new"}', values: _x10 570x10}
    alert_rule_test:
      - {alertname: IdempotencyBurstOfDoubts, eval_time: 10m, exp_alerts: *burst}
      - {alertname: IdempotencyBurstOfDoubts, eval_time: 16m}

  - name: one late success is enough
    interval: 1m
    input_series:
      - {series: 'idempotency_late_successes_total{job="p"}', values: 0x5 1x70}
    alert_rule_test:
      - {alertname: IdempotencyLateSuccess, eval_time: 5m}
      - alertname: IdempotencyLateSuccess
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: p, severity: critical}
            exp_annotations:
              summary: A payment succeeded after its key was released. Look for a second charge.
              runbook: docs/runbook.md#a-late-success
      - {alertname: IdempotencyLateSuccess, eval_time: 70m}

  - name: one loss of commits is enough
    interval: 1m
    input_series:
      - {series: 'idempotency_history_losses_total{job="p"}', values: 0x5 1x70}
    alert_rule_test:
      - {alertname: IdempotencyHistoryLost, eval_time: 5m}
      - alertname: IdempotencyHistoryLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: p, severity: critical}
            exp_annotations:
              summary: The database lost commits. Keys were put back as doubts, and payments may be paused.
              runbook: docs/runbook.md#the-database-lost-commits
      - {alertname: IdempotencyHistoryLost, eval_time: 70m}

  - name: one proxy that has lost the database is enough, and one bad scrape is not
    interval: 1m
    input_series:
      - {series: 'idempotency_database_up{job="p", instance="a"}', values: 1 0 1 0 0 0}
      - {series: 'idempotency_database_up{job="p", instance="b"}', values: 1x5}
    alert_rule_test:
      - {alertname: IdempotencyDatabaseDown, eval_time: 1m}
      - alertname: IdempotencyDatabaseDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: p, severity: critical}
            exp_annotations:
              summary: The database does not answer 1 of the proxies. They refuse payments.
              runbook: docs/runbook.md#payments-are-refused

  - name: unguarded traffic does not hide refusals, and callers' mistakes are none
    interval: 1m
    input_series:
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="forwarded"}', values: 0+80x30}
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="key_reused"}', values: 0+10x30}
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="overloaded"}', values: 0x10 10+10x19}
      - {series: 'idempotency_requests_total{job="p", route="none", outcome="passthrough"}', values: 0+9000x30}
    alert_rule_test:
      - {alertname: IdempotencyRefusingPayments, eval_time: 10m}
      - alertname: IdempotencyRefusingPayments
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: p, outcome: overloaded, severity: critical}
            exp_annotations:
              summary: 10% of guarded requests get overloaded.
              runbook: docs/runbook.md#payments-are-refused

  - name: replays do not hide a failing backend, and a shadow route's rare failures are rare
    interval: 1m
    input_series:
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="forwarded"}', values: 0+80x30}
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="replayed"}', values: 0+900x30}
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="upstream_timeout"}', values: 0+1x10 30+20x19}
      - {series: 'idempotency_requests_total{job="p", route="s", outcome="passthrough"}', values: 0+900x30}
      - {series: 'idempotency_requests_total{job="p", route="s", outcome="upstream_failed"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: IdempotencyBackendFailing, eval_time: 10m}
      - alertname: IdempotencyBackendFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: p, route: r, severity: critical}
            exp_annotations:
              summary: 20% on r get no backend answer.
              runbook: docs/runbook.md#the-backend-is-failing

  - name: a refused file has ten minutes to be corrected
    interval: 1m
    input_series:
      - {series: 'idempotency_config_last_reload_successful{job="p"}', values: 1 0x15}
    alert_rule_test:
      - {alertname: IdempotencyConfigRefused, eval_time: 9m}
      - alertname: IdempotencyConfigRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: The configuration file was refused, and would stop the next start. See the log.
              runbook: docs/configuration.md#reloading

  - name: a worker that died long ago is forgotten
    interval: 1m
    input_series:
      - {series: 'idempotency_worker_restarts_total{job="p"}', values: 3x20 4x5}
    alert_rule_test:
      - {alertname: IdempotencyWorkerDied, eval_time: 20m}
      - alertname: IdempotencyWorkerDied
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: A worker died, and its open payments go into doubt. Check the memory limit.
              runbook: docs/runbook.md#a-proxy-or-a-worker-died

  - name: a short burst is not shedding, and a lasting one names its reason
    interval: 1m
    input_series:
      - {series: 'idempotency_shed_total{job="p", reason="database"}', values: 0x20 120+120x20}
      - {series: 'idempotency_shed_total{job="p", reason="share"}', values: 0 10x40}
    alert_rule_test:
      - {alertname: IdempotencyShedding, eval_time: 7m}
      - alertname: IdempotencyShedding
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: p, reason: database, severity: warning}
            exp_annotations:
              summary: "2 requests a second are shed: database."
              runbook: docs/runbook.md#requests-are-shed

  - name: one step of the clock is enough
    interval: 1m
    input_series:
      - {series: 'idempotency_clock_steps_total{job="p"}', values: 0x5 1x70}
    alert_rule_test:
      - {alertname: IdempotencyClockStepped, eval_time: 5m}
      - {alertname: IdempotencyClockStepped, eval_time: 70m}
      - alertname: IdempotencyClockStepped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: The database's clock stepped. Check its time synchronisation.
              runbook: docs/runbook.md#the-database-clock-stepped

  - name: a control that fails once is forgiven
    interval: 1m
    input_series:
      - {series: 'idempotency_probe_control_failing{job="p", route="r"}', values: 0 1 0x5 1x10}
    alert_rule_test:
      - {alertname: IdempotencyProbeControlFailing, eval_time: 7m}
      - alertname: IdempotencyProbeControlFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: p, route: r, severity: warning}
            exp_annotations:
              summary: The probe of r misses a real payment, or finds a decoy.
              runbook: docs/runbook.md#a-probe-fails-its-control

  - name: a queue that empties now and then is being delivered
    interval: 1m
    input_series:
      - {series: 'idempotency_events_pending{job="p", instance="a"}', values: 2 0 2 0 2 0 2 0 2 0 2 0 2 0 3x20}
      - {series: 'idempotency_events_pending{job="p", instance="b"}', values: 0x13 3x20}
    alert_rule_test:
      - {alertname: IdempotencyEventsUndelivered, eval_time: 13m}
      - alertname: IdempotencyEventsUndelivered
        eval_time: 32m
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: At least 3 events wait to be delivered.
              runbook: docs/runbook.md#events-are-not-delivered

  - name: lines that were dropped long ago are forgotten
    interval: 1m
    input_series:
      - {series: 'idempotency_log_dropped_lines_total{job="p"}', values: 9x20 50x5}
    alert_rule_test:
      - {alertname: IdempotencyLogLinesDropped, eval_time: 20m}
      - alertname: IdempotencyLogLinesDropped
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: Log lines were dropped. Check whatever reads the log.
              runbook: docs/runbook.md#log-lines-are-dropped

  - name: one retry under a new credential is enough
    interval: 1m
    input_series:
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="caller_changed"}', values: 0x5 1x70}
    alert_rule_test:
      - {alertname: IdempotencyCallerChanged, eval_time: 5m}
      - {alertname: IdempotencyCallerChanged, eval_time: 70m}
      - alertname: IdempotencyCallerChanged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: p, route: r, severity: warning}
            exp_annotations:
              summary: Retries on r seem to come from another caller, and get 409.
              runbook: docs/runbook.md#callers-change-credentials

  - name: a few expired tokens are normal
    interval: 1m
    input_series:
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="forwarded"}', values: 0+100x50}
      - {series: 'idempotency_requests_total{job="p", route="r", outcome="token_invalid"}', values: 0+2x20 140+100x29}
    alert_rule_test:
      - {alertname: IdempotencyTokensRefused, eval_time: 20m}
      - alertname: IdempotencyTokensRefused
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: p, route: r, severity: warning}
            exp_annotations:
              summary: 50% on r get token_invalid.
              runbook: docs/runbook.md#tokens-are-refused

  - name: a proxy under any job's name fails its scrapes, and then disappears
    interval: 1m
    input_series:
      - {series: 'up{job="p", instance="a"}', values: 1x3 0x4 stale}
      - {series: 'idempotency_database_up{job="p", instance="a"}', values: 1x3 stale}
      - {series: 'up{job="p", instance="no proxy"}', values: 0x15}
    alert_rule_test:
      - {alertname: IdempotencyProxyDown, eval_time: 5m}
      - alertname: IdempotencyProxyDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: p, instance: a, severity: critical}
            exp_annotations: &down
              summary: A proxy cannot be scraped, or none is known to Prometheus.
              runbook: docs/runbook.md#a-proxy-or-a-worker-died
      - alertname: IdempotencyProxyDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: *down
