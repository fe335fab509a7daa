-- The lease, which says which relay is active. Its fence changes with each holder.

-- No lease lasts 3 s. So one that seems to was stamped before the clock stepped back, and its holder may be dead.
CREATE OR REPLACE FUNCTION @schema@.is_unexpired(expires_at timestamptz) RETURNS boolean LANGUAGE sql
RETURN expires_at BETWEEN clock_timestamp() AND clock_timestamp() + interval '3 seconds';

-- Returns a new fence if the lease is free, or is still held under `last_fence`. A relay that
-- `has_broker` also takes it from one that has not.
CREATE OR REPLACE FUNCTION @schema@.take_lease(
    built_for integer, last_fence bigint, length interval, has_broker boolean
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    -- Fences follow the clock, so a database that lost its last commits does not repeat one.
    by_clock bigint := extract(epoch FROM clock_timestamp()) * 1e6;
    taken bigint;
BEGIN
    UPDATE @schema@.lease
    SET fence = greatest(fence + 1, by_clock), checked_fence = greatest(fence + 1, by_clock),
        expires_at = clock_timestamp() + length, steady_since = clock_timestamp()
    WHERE NOT @schema@.is_unexpired(expires_at) OR fence = last_fence OR has_broker AND broker_lost_at IS NOT NULL
    RETURNING fence INTO taken;
    -- Checked last, since the UPDATE may have waited for a migration.
    PERFORM @schema@.check_served(built_for);
    RETURN taken;
END $$;

-- Returns whether the lease was still held. A slow disk must not cost the lease, so the commit does not wait for it.
CREATE OR REPLACE FUNCTION @schema@.renew_lease(built_for integer, held bigint, length interval)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.check_served(built_for), set_config('synchronous_commit', 'off', true);
    UPDATE @schema@.lease
    SET expires_at = clock_timestamp() + length,
        steady_since = CASE WHEN expires_at < clock_timestamp() THEN clock_timestamp() ELSE steady_since END
    WHERE fence = held;
    RETURN FOUND;
END $$;

-- `fence` is a key, so a takeover waits for the transactions that have checked it, and a renewal does not.
CREATE OR REPLACE FUNCTION @schema@.check_fence(held bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema@.lease WHERE fence = held FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'another relay has taken over' USING ERRCODE = 'OB001';
    END IF;
END $$;

-- The order of the service's queue depends on this, so it must outlast a crash of the database.
CREATE OR REPLACE FUNCTION @schema@.record_most_requeued(held bigint, count integer) RETURNS void
LANGUAGE plpgsql @brief_waits@ AS $$
BEGIN
    PERFORM @schema@.check_fence(held), @schema@.commit_durably();
    UPDATE @schema@.lease SET most_requeued = count WHERE most_requeued <> count;
END $$;

-- For a read, which need not keep a takeover waiting.
-- It spares a relay that wakes from a pause from sending duplicates.
CREATE OR REPLACE FUNCTION @schema@.snapshot_for(held bigint) RETURNS text LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.lease WHERE fence = held) THEN
        PERFORM @schema@.check_fence(held);
    END IF;
    RETURN pg_current_snapshot();
END $$;

-- Tells this database from any copy of it. A copy has the same rows, but another server, OID or schema.
CREATE OR REPLACE FUNCTION @schema@.database_identity() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT @schema@.rfc3339(pg_postmaster_start_time()) || ' ' || oid || ' @schema@' FROM pg_database
    WHERE datname = current_database()
$$;
