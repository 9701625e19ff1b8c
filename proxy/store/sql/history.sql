-- The pause after a restart, a promotion or a restore, and putting back the claims that were lost.

-- name: epoch
SELECT idempotency_epoch();

-- name: read_pause
-- A paused_at far in the future means that the clock has stepped back, and must not stop payments.
SELECT idempotency_epoch() AS current,
    max(epoch) FILTER (WHERE node = 0) AS noted_for_coordinator,
    max(epoch) FILTER (WHERE node = :node) AS noted,
    max(paused_at) IS NULL AS was_never_paused,
    coalesce(bool_or(abs(date_part('epoch', now() - paused_at)) < :pause_s), false) OR EXISTS (
        SELECT FROM idempotency_losses WHERE uncovered_until IS NOT NULL AND resumed_at IS NULL
    ) AS is_paused
FROM idempotency_epochs;

-- name: note_epoch
-- It waits for no standby, since whatever could lose this commit begins another epoch.
INSERT INTO idempotency_epochs (node, epoch, paused_at)
SELECT :node, :epoch, CASE WHEN :pauses THEN now() END
WHERE set_config('synchronous_commit', 'local', true) IS NOT NULL
ON CONFLICT (node) DO UPDATE SET epoch = excluded.epoch, paused_at = now()
WHERE :pauses;

-- name: read_records
SELECT id, attempt::text, attempts, date_part('epoch', claimed_at) AS claimed_at,
    r.state = 'in_flight' AS is_open, {state} = 'expired' AS is_expired
FROM idempotency_records AS r
WHERE id = ANY (:ids) AND NOT {is_fence};

-- name: read_decisions
SELECT record_id, attempt::text, date_part('epoch', at) AS at,
    action = 'release' AND NOT forced AS is_unforced_release
FROM idempotency_audit
WHERE record_id = ANY (:ids) AND action IN ('release', 'complete');

-- name: put_back
-- A running attempt gets a new lease, and any other is in doubt. It replaces only a row that is
-- out of date, whatever other workers have put back meanwhile.
WITH {durably},
batch AS (
    SELECT {claims},
        unnest(:attempts::integer[]) AS attempts,
        unnest(:claimed_at::float8[]) AS claimed_at,
        unnest(:deadline_at::float8[]) AS deadline_at,
        unnest(:lease_s::float8[]) AS lease_s,
        unnest(:left_s::float8[]) AS left_s,
        unnest(:late_status::smallint[]) AS late_status
)
INSERT INTO idempotency_records AS r (
    {claimed}, attempts, late_status, state, doubt_reason,
    claimed_at, deadline_at, lease_until, expires_at
)
SELECT {claimed}, attempts, late_status,
    CASE WHEN lease_s > 0 THEN 'in_flight' ELSE 'in_doubt' END,
    CASE WHEN lease_s = 0 THEN 'the database lost this record, and a proxy put it back' END,
    to_timestamp(claimed_at), to_timestamp(deadline_at),
    clock.now + make_interval(secs => lease_s), clock.now + make_interval(secs => left_s)
FROM clock, batch
ON CONFLICT (id) DO UPDATE
SET (
    {claimed}, attempts, late_status, state, doubt_reason,
    claimed_at, deadline_at, lease_until, expires_at,
    status, answer, completed_at, completed_by, reopened_at, probe_at
) = (
    SELECT {claimed}, attempts, late_status, state, doubt_reason,
        claimed_at, deadline_at, lease_until, expires_at,
        status, answer, completed_at, completed_by, reopened_at, probe_at
    FROM (SELECT excluded.*) AS remembered_claim
)
WHERE {is_fence} OR {state} = 'expired' OR CASE
    WHEN r.attempt = excluded.attempt THEN r.state = 'in_flight'
    ELSE (r.claimed_at, r.attempts) < (excluded.claimed_at, excluded.attempts)
END;

-- name: last_kept
-- The time of a commit that survived, shortly before a claim that was lost. Naming that record
-- sends the statement to its node.
SELECT date_part('epoch', max(completed_at)) FROM (
    SELECT completed_at FROM idempotency_records
    WHERE expires_at < now() + interval '4000 years' AND id <> :id
    ORDER BY expires_at DESC
    LIMIT 1000
) AS latest
WHERE completed_at < to_timestamp(:before);

-- name: note_loss
WITH {durably}
INSERT INTO idempotency_losses (loss, noticed_at, first_record, keys, since, uncovered_until)
SELECT :loss, :noticed_at, :first_record, :keys, :since, :uncovered_until FROM clock
ON CONFLICT (loss) DO UPDATE
SET keys = excluded.keys, since = excluded.since, uncovered_until = excluded.uncovered_until;

-- name: audit
WITH {durably}
INSERT INTO idempotency_audit (record_id, entry, at, attempt, actor, action, key, route, reason)
SELECT :id, :entry, now(), :loss, :actor, :action, '', '', :reason FROM clock
ON CONFLICT DO NOTHING;

-- name: losses
SELECT loss, noticed_at, first_record, keys, since, uncovered_until, resumed_at
FROM idempotency_losses
WHERE noticed_at > now() - make_interval(secs => :age_s)
    OR uncovered_until IS NOT NULL AND resumed_at IS NULL
ORDER BY noticed_at DESC;

-- name: resume
WITH {durably}
UPDATE idempotency_losses SET resumed_at = clock.now FROM clock WHERE loss = ANY (:losses);
