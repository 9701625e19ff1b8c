-- What probes and operators do to a record. Each decision applies only to the attempt that it names,
-- and commits together with its audit entry. It also names the time when the record was last
-- reopened, if ever, so that a decision from before a reopening does not apply after it.

-- name: release_if_doubtful
-- A release needs force in two cases: the owner lost its lease without a word and may still send the
-- request, or the backend has reported a success after all.
WITH {durably},
decisions AS MATERIALIZED (
    SELECT unnest(:record_id::bytea[]) AS id, unnest(:attempt::uuid[]) AS attempt,
        unnest(:entry::uuid[]) AS entry, unnest(:actor::text[]) AS actor,
        unnest(:reason::text[]) AS reason, unnest(:reopened_at::timestamptz[]) AS reopened_at,
        unnest(:force::bool[]) AS force
    FROM clock
),
changed AS (
    DELETE FROM idempotency_records AS r USING decisions AS o
    WHERE r.id = ANY (:ids) AND r.id = o.id AND r.attempt = o.attempt AND {is_doubtful}
        AND r.reopened_at IS NOT DISTINCT FROM o.reopened_at
        AND (o.force OR r.late_status IS NULL AND (
            r.deadline_at <= {now}
            OR r.state = 'in_doubt' AND (r.reopened_at IS NULL OR r.doubt_reason IS NOT NULL)
        ))
    RETURNING r.id, r.attempt, r.key, r.route, r.reopened_at, o.entry, o.actor, o.reason, o.force
),
announced AS (
    UPDATE idempotency_announced AS d
    SET settled_at = now(), action = 'release', actor = c.actor
    FROM changed AS c
    WHERE d.record_id = ANY (:ids) AND d.record_id = c.id AND d.attempt = c.attempt
        AND d.reopened_at IS NOT DISTINCT FROM c.reopened_at AND d.action IS NULL
)
INSERT INTO idempotency_audit (
    record_id, entry, at, attempt, actor, action, key, route, reason, forced, reopened_at
)
SELECT id, entry, now(), attempt, actor, 'release', key, route, reason, force, reopened_at FROM changed
RETURNING entry;

-- name: complete_if_doubtful
WITH {durably},
decisions AS MATERIALIZED (
    SELECT now, unnest(:record_id::bytea[]) AS id, unnest(:attempt::uuid[]) AS attempt,
        unnest(:entry::uuid[]) AS entry, unnest(:actor::text[]) AS actor,
        unnest(:reason::text[]) AS reason, unnest(:reopened_at::timestamptz[]) AS reopened_at,
        unnest(:status::smallint[]) AS status, unnest(:answer::bytea[]) AS answer,
        unnest(:ttl_s::float8[]) AS ttl_s
    FROM clock
),
changed AS (
    UPDATE idempotency_records AS r
    SET state = 'completed', status = o.status, answer = o.answer, completed_by = o.actor,
        completed_at = o.now, expires_at = o.now + make_interval(secs => o.ttl_s)
    FROM decisions AS o
    WHERE r.id = ANY (:ids) AND r.id = o.id AND r.attempt = o.attempt AND {is_doubtful}
        AND r.reopened_at IS NOT DISTINCT FROM o.reopened_at
    RETURNING r.id, r.attempt, r.key, r.route, r.reopened_at, r.status, o.entry, o.actor, o.reason
),
announced AS (
    UPDATE idempotency_announced AS d
    SET settled_at = now(), action = 'complete', actor = c.actor, status = c.status
    FROM changed AS c
    WHERE d.record_id = ANY (:ids) AND d.record_id = c.id AND d.attempt = c.attempt
        AND d.reopened_at IS NOT DISTINCT FROM c.reopened_at AND d.action IS NULL
)
INSERT INTO idempotency_audit (
    record_id, entry, at, attempt, actor, action, key, route, reason, status, reopened_at
)
SELECT id, entry, now(), attempt, actor, 'complete', key, route, reason, status, reopened_at
FROM changed
RETURNING entry;

-- name: reopen_if_decided
-- A reopened record is left to a person, so its policy now says `hold`: no retry or expiry ends it.
-- Its public id holds reopened_at, which must therefore differ each time, whatever the clock does.
WITH {durably},
changed AS (
    UPDATE idempotency_records AS r
    SET state = 'in_doubt', status = NULL, answer = NULL, completed_at = NULL, expires_at = NULL,
        completed_by = NULL, announced = NULL, counted = NULL, lease_until = clock.now,
        reopened_at = greatest(clock.now, r.reopened_at + interval '1 microsecond'),
        terms = regexp_replace(r.terms, '"on_doubt": *"\w+"', '"on_doubt":"hold"'),
        probe_at = NULL, probed_at = NULL, probe_result = NULL
    FROM clock
    WHERE r.id = :id AND r.attempt = :attempt AND {state} = 'completed' AND r.completed_by IS NOT NULL
        AND r.reopened_at IS NOT DISTINCT FROM :reopened_at::timestamptz
    RETURNING r.key, r.route, r.reopened_at
),
audited AS (
    INSERT INTO idempotency_audit (
        record_id, entry, at, attempt, actor, action, key, route, reason, reopened_at
    )
    SELECT :id, gen_random_uuid(), now(), :attempt, :actor, 'reopen', key, route, :reason,
        :reopened_at
    FROM changed
)
SELECT reopened_at FROM changed;

-- name: erase_if_completed
-- Erasing again adds no entry, and returns no row. Two at once give their entries the same id.
WITH {durably},
changed AS (
    UPDATE idempotency_records AS r
    SET answer = NULL, remembered = NULL, search_tokens = NULL
    FROM clock
    WHERE r.id = :id AND r.attempt = :attempt AND {state} = 'completed'
        AND r.reopened_at IS NOT DISTINCT FROM :reopened_at::timestamptz
    RETURNING r.key, r.route, r.reopened_at
),
announced AS (
    UPDATE idempotency_announced AS d SET remembered = NULL FROM changed WHERE d.record_id = :id
),
queued AS (
    UPDATE idempotency_events AS e SET remembered = NULL FROM changed WHERE e.record_id = :id
),
audited AS (
    INSERT INTO idempotency_audit (
        record_id, entry, at, attempt, actor, action, key, route, reason, reopened_at
    )
    SELECT :id, md5(concat('erase', :attempt::uuid, date_part('epoch', c.reopened_at)))::uuid,
        now(), :attempt, :actor, 'erase', c.key, c.route, :reason, c.reopened_at
    FROM changed AS c
    WHERE c.reopened_at IS NOT NULL OR NOT EXISTS (
        SELECT FROM idempotency_audit AS a  -- release 1's entries have any id
        WHERE a.record_id = :id AND a.attempt = :attempt AND a.action = 'erase'
    )
    ON CONFLICT DO NOTHING
    RETURNING entry
)
SELECT entry FROM audited;

-- name: note_late_success
WITH {durably}
UPDATE idempotency_records AS r SET late_status = :status
FROM clock
WHERE r.id = :id AND r.attempt = :attempt
RETURNING r.status, r.reopened_at IS NOT NULL AS was_reopened;

-- name: audit_late_success
-- The attempt's id serves as the entry's, so that a repeated write adds nothing.
WITH {durably},
audited AS (
    INSERT INTO idempotency_audit (
        record_id, entry, at, attempt, actor, action, key, route, reason, status
    )
    SELECT :id, :attempt, now(), :attempt, 'proxy', 'late_success', :key, :route, :reason,
        :status::smallint
    FROM clock
    ON CONFLICT DO NOTHING
    RETURNING record_id, at, attempt, key, route, reason
)
INSERT INTO idempotency_events (
    record_id, event, receiver, type, at, due_at, attempt, key, route, remembered, status, reason
)
SELECT record_id, gen_random_uuid(), unnest(:receivers::text[]), 'late_success', at, at, attempt,
    key, route, :remembered::bytea, :status::smallint, reason
FROM audited;
