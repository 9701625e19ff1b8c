-- What `doctor` and the health checks ask. Only the last statement writes.

-- name: server
-- Neon turns fsync and full_page_writes off, because its storage servers do their work.
SELECT current_setting('server_version_num')::integer / 10000 AS major,
    current_setting('server_encoding') AS encoding,
    is_neon,
    current_setting('fsync')::boolean OR is_neon AS fsync,
    current_setting('full_page_writes')::boolean OR is_neon AS full_page_writes,
    current_setting('autovacuum')::boolean AS autovacuum,
    current_setting('synchronous_standby_names') AS standby_names,
    -- Each is null unless the role has pg_monitor. A running base backup is no standby.
    ARRAY(
        SELECT sync_state FROM pg_stat_replication WHERE state IS DISTINCT FROM 'backup'
    ) AS standbys,
    ARRAY(
        SELECT relname::text FROM pg_class
        WHERE relpersistence <> 'p' AND oid IN (SELECT to_regclass(unnest(:tables::text[])))
    ) AS unlogged
FROM (SELECT coalesce(current_setting('neon.timeline_id', true), '') <> '' AS is_neon) AS provider;

-- name: has_citus
SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL;

-- name: role
WITH lacks (what) AS (
    -- What does not exist yet lacks nothing.
    SELECT string_agg(privilege, ', ' ORDER BY place) || ' ON ' || name
    FROM unnest(:tables::text[], :privileges::text[])
        WITH ORDINALITY AS needed (name, privilege, place)
    WHERE NOT has_table_privilege(to_regclass(name), privilege)
    GROUP BY name
    UNION ALL
    SELECT 'EXECUTE ON FUNCTION ' || name
    FROM unnest(:functions::text[]) AS name
    WHERE NOT has_function_privilege(to_regproc(name), 'EXECUTE')
),
strangers (who) AS (
    -- A column's own grant counts too. Superusers, and the roles of this one, are no strangers.
    SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid,
        LATERAL (SELECT * FROM aclexplode(relacl) UNION SELECT * FROM aclexplode(attacl)) AS granted
    WHERE pg_class.oid IN (SELECT to_regclass(unnest(:tables::text[]))) AND grantee <> relowner
        AND grantee NOT IN (
            SELECT oid FROM pg_roles
            WHERE rolsuper OR rolname = current_user
                OR pg_has_role(oid, 'USAGE') AND NOT current_setting('is_superuser')::boolean
        )
)
SELECT quote_ident(current_user) AS name,
    current_setting('is_superuser')::boolean AS is_superuser,
    coalesce(has_schema_privilege(current_schema(), 'CREATE'), false) AS may_create,
    (
        SELECT pg_has_role(relowner, 'USAGE') FROM pg_class
        WHERE oid = to_regclass('idempotency_records')
    ) AS owns_tables,
    ARRAY(SELECT what FROM lacks ORDER BY what COLLATE "C") AS lacks,
    ARRAY(SELECT who FROM strangers ORDER BY who) AS strangers;

-- name: upstreams
-- Ids are digests, so the first of them are a fair sample. rules/remembered.py writes `origin`.
SELECT DISTINCT substring(origin FROM '"upstream":"(\w+)"')
FROM (
    SELECT origin FROM idempotency_records AS r WHERE {state} <> 'expired' ORDER BY id LIMIT :limit
) AS sample;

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
