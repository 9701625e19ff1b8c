-- Every list of routes that a running proxy or a live record may need, with each route's key
-- scheme. Times are by the database's clock, less the steps that idempotency_clocks records.
CREATE TABLE idempotency_route_tables (
    digest       text PRIMARY KEY,
    routes       text NOT NULL,         -- JSON: [{methods, shape, schemes, is_fallback}, ...]
    first_joined bigint NOT NULL,       -- orders the rows by when they were added
    joined       bigint NOT NULL,       -- on the same scale: since when it has been fenced
    seen_at      timestamptz NOT NULL,  -- when a proxy last said that it runs with these routes
    needs        text,                  -- JSON: by a scheme's mark, when its last record expires
    check_at     timestamptz            -- no proxy works `needs` out again before this
);

CALL idempotency_grant_like_records('idempotency_route_tables');

-- Releases 1 and 2 kept one row for each route. A route in force lists the routes that take
-- requests before it (`behind`), from which their order can be recovered.
WITH RECURSIVE known AS (
    SELECT 2 AS release, method, shape, keying, also_look_up, names, behind
    FROM idempotency_keyings
    UNION ALL
    SELECT 1, method, shape, keying, NULL, names, behind
    FROM idempotency_routes
    WHERE behind IS NOT NULL OR keying NOT IN (SELECT keying FROM idempotency_keyings)
),
depths AS (
    SELECT release, method, shape, 0 AS depth FROM known WHERE behind IS NOT NULL
    UNION
    SELECT later.release, later.method, later.shape, earlier.depth + 1
    FROM depths AS earlier
        JOIN known AS later USING (release, method)
    WHERE earlier.shape = ANY (later.behind)
),
placed AS (
    SELECT known.*, deepest.depth,
        -- The routes in force make one table. Each scheme that is no longer in force makes another,
        -- since a removed route may still have live records.
        CASE WHEN behind IS NULL THEN keying ELSE release::text END AS route_table
    FROM known
        LEFT JOIN (
            SELECT release, method, shape, max(depth) AS depth FROM depths GROUP BY 1, 2, 3
        ) AS deepest USING (release, method, shape)
    -- A long-gone route must not make the upgrade ask for its `jwt` or `authorize`.
    WHERE behind IS NOT NULL OR keying !~ '"(jwt|auth|auth_body):'
),
route_tables AS (
    SELECT DISTINCT json_agg(
        json_build_object(
            'methods', ARRAY[method],
            'shape', shape,
            'schemes', array_remove(ARRAY[keying, also_look_up], NULL),
            'is_fallback', shape = '/**' AND names = '{unmatched}'
        )
        ORDER BY depth, method, shape
    )::text AS routes
    FROM placed
    GROUP BY route_table
)
INSERT INTO idempotency_route_tables (digest, routes, first_joined, joined, seen_at)
SELECT md5(routes), routes, 0, 0, now() - make_interval(
    secs => coalesce((SELECT total_s FROM idempotency_clocks WHERE node = 0), 0)
)
FROM route_tables;

-- An earlier release checks itself against these tables when it starts. It cannot see the schemes
-- above, so it could forward a paid key. Without the tables it stops with an error, while one that
-- is already running goes on.
DROP TABLE idempotency_keyings, idempotency_routes;
