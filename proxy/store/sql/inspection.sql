-- What `doctor` asks. Nothing here writes, and any role may run all but the last statement.

-- name: server
SELECT current_setting('server_version_num')::integer / 10000 AS major,
    current_setting('server_encoding') AS encoding,
    current_setting('fsync')::boolean AS fsync,
    current_setting('full_page_writes')::boolean AS full_page_writes,
    current_setting('autovacuum')::boolean AS autovacuum,
    current_setting('synchronous_standby_names') AS standby_names,
    -- Each is null unless the role has pg_monitor. A running base backup is no standby.
    ARRAY(
        SELECT sync_state FROM pg_stat_replication WHERE state IS DISTINCT FROM 'backup'
    ) AS standbys,
    ARRAY(
        SELECT relname::text FROM pg_class
        WHERE relpersistence <> 'p' AND oid IN (SELECT to_regclass(unnest(:tables::text[])))
    ) AS unlogged;

-- name: has_citus
SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL;

-- name: distribution
SELECT true FROM pg_dist_partition WHERE logicalrelid = to_regclass('idempotency_records');

-- name: role
SELECT quote_ident(current_user) AS name,
    current_setting('is_superuser')::boolean AS is_superuser,
    coalesce(has_schema_privilege(current_schema(), 'CREATE'), false) AS may_create,
    (
        SELECT pg_has_role(relowner, 'USAGE') FROM pg_class
        WHERE oid = to_regclass('idempotency_records')
    ) AS owns_tables;

-- name: missing_privileges
-- What does not exist yet lacks nothing.
SELECT string_agg(privilege, ', ' ORDER BY place) || ' ON ' || name
FROM unnest(:tables::text[], :privileges::text[]) WITH ORDINALITY AS needed (name, privilege, place)
WHERE NOT has_table_privilege(to_regclass(name), privilege)
GROUP BY name
UNION ALL
SELECT 'EXECUTE ON FUNCTION ' || name
FROM unnest(:functions::text[]) AS name
WHERE NOT has_function_privilege(to_regproc(name), 'EXECUTE');

-- name: keys_of_next_records
-- The records after id :after, grouped by the keys that seal them. vault.py has the layouts.
WITH piece AS MATERIALIZED (
    SELECT id, coalesce(expires_at, 'infinity') AS expires_at,
        {state} <> 'expired' AND NOT {is_fence} AS is_live,
        CASE WHEN octet_length(fingerprint) > 32 THEN substr(fingerprint, 1, 4) END AS fingerprint,
        substr(answer, 1, 5) AS answer,
        substr(remembered, 1, 5) AS remembered
    FROM idempotency_records AS r
    WHERE id > :after
    ORDER BY id
    LIMIT :limit
)
SELECT max(encode(id, 'hex') COLLATE "C") AS last_id,
    count(*) AS seen,
    count(*) FILTER (WHERE is_live) AS live,
    date_part('epoch', max(expires_at)) - date_part('epoch', now()) AS lasts_s,
    fingerprint,
    CASE WHEN substr(answer, 1, 1) = '\x01' THEN substr(answer, 2) END,
    CASE WHEN substr(remembered, 1, 1) = '\x01' THEN substr(remembered, 2) END
FROM piece
GROUP BY 5, 6, 7;

-- name: try_write
SELECT idempotency_try_write('idempotency_records', :id, :filler);
