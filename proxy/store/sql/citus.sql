-- What the store asks of a Citus coordinator.

-- name: was_ever_distributed
SELECT to_regproc('idempotency_hold_shards') IS NOT NULL;

-- name: distribution
SELECT true FROM pg_dist_partition WHERE logicalrelid = to_regclass('idempotency_records');

-- name: records_oid
-- Citus can replace the table. Until all nodes have committed that, the name still leads to the old
-- table, while a query of the catalog shows only the new one.
SELECT to_regclass('idempotency_records')::oid;

-- name: table_exists
SELECT FROM pg_class WHERE oid = :table;

-- name: placement
-- Each shard of the records, with its neighbours in the other tables.
SELECT own.shardid, own.shardminvalue::integer, own.shardmaxvalue::integer,
    placed.groupid AS node, node.nodename AS host, node.nodeport AS port,
    array_agg(class.relname::text ORDER BY class.relname) AS tables,
    array_agg(class.relname || '_' || beside.shardid ORDER BY class.relname) AS shard_tables
FROM pg_dist_partition AS records
    JOIN pg_dist_shard AS own ON own.logicalrelid = records.logicalrelid
    JOIN pg_dist_placement AS placed ON placed.shardid = own.shardid
    JOIN pg_dist_node AS node ON node.groupid = placed.groupid AND node.noderole = 'primary'
    JOIN pg_dist_partition AS other ON other.colocationid = records.colocationid
    JOIN pg_class AS class ON class.oid = other.logicalrelid AND class.relname LIKE 'idempotency%'
    JOIN pg_dist_shard AS beside
        ON beside.logicalrelid = other.logicalrelid AND beside.shardminvalue = own.shardminvalue
WHERE records.logicalrelid = :table::oid
GROUP BY 1, 2, 3, 4, 5, 6
ORDER BY 2;

-- name: has_extension
SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus');

-- name: prepare_to_distribute
-- Proxies write to a shard's own table, which has no other way to keep a second copy in step.
SET LOCAL citus.shard_replication_factor = 1;
SET LOCAL citus.multi_shard_modify_mode = sequential;

-- name: create_guard
-- A move holds these locks while it hands a shard over, and leaves the old table behind for a
-- while. So a statement commits only if its shards were here when it began and are here still.
-- Citus gives the locks only to the tables' owner.
CREATE OR REPLACE FUNCTION idempotency_hold_shards(
    records regclass, shards bigint[], ids bytea[], here_at_first bigint
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '100ms'
AS $$
DECLARE
    share_lock CONSTANT integer = 5;
    needed bigint[] = shards;
BEGIN
    IF ids IS NOT NULL THEN
        needed = ARRAY(
            SELECT DISTINCT get_shard_id_for_distribution_column(records, id)
            FROM unnest(ids) AS id ORDER BY 1
        );
    END IF;
    PERFORM lock_shard_metadata(share_lock, needed);
    IF NOT (needed <@ shards AND here_at_first = cardinality(shards) AND cardinality(shards) = (
        SELECT count(*) FROM pg_dist_placement
        WHERE shardid = ANY (shards) AND groupid = (SELECT groupid FROM pg_dist_local_group)
    )) THEN
        RAISE 'a shard is not on this node' USING ERRCODE = 'IP001';
    END IF;
    RETURN true;
END
$$;
GRANT EXECUTE ON FUNCTION idempotency_hold_shards TO PUBLIC;

-- name: distribute_functions
SELECT create_distributed_function(oid::regprocedure) FROM pg_proc
WHERE proname LIKE 'idempotency\_%' AND prokind = 'f' AND pg_function_is_visible(oid);

-- name: tables_to_distribute
-- A table is about records if a record's id is in its primary key. The records come first.
SELECT class.relname::text, its.attname::text
FROM pg_class AS class
    JOIN pg_index AS key ON key.indrelid = class.oid AND key.indisprimary
    JOIN pg_attribute AS its ON its.attrelid = class.oid AND its.attnum = ANY (key.indkey)
WHERE class.relname ~ '^idempotency_[a-z_]+$' AND pg_table_is_visible(class.oid)
    AND its.attname IN ('id', 'record_id') AND its.atttypid = 'bytea'::regtype
    AND class.oid NOT IN (SELECT logicalrelid FROM pg_dist_partition WHERE partmethod = 'h')
ORDER BY class.relname <> 'idempotency_records', 1;

-- name: distribute_records
SELECT create_distributed_table(
    'idempotency_records', 'id', colocate_with => 'none', shard_count => :shards
);

-- name: distribute_beside_records
SELECT create_distributed_table(:name::text, :by, colocate_with => 'idempotency_records');

-- name: drop_local_copy
SELECT truncate_local_data_after_distributing_table(:name::text);
