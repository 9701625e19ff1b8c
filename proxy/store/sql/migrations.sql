-- The list of the migrations that this database has had.

-- name: has_table
SELECT to_regclass('idempotency_migrations') IS NOT NULL;

-- name: create_table
CREATE TABLE IF NOT EXISTS idempotency_migrations (
    name text PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- name: applied
SELECT name FROM idempotency_migrations;

-- name: note_applied
INSERT INTO idempotency_migrations VALUES (:name);
