-- Keeps the tables small.

-- Deletes one small batch of each kind of old record. Returns whether more may be left.
CREATE OR REPLACE FUNCTION @schema@.prune(keep_ids interval, keep_steps interval, keep_sagas interval, batch integer)
RETURNS boolean LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    ids integer;
    steps text[];
    releases integer;
    sagas integer;
BEGIN
    DELETE FROM @schema@.seen WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.seen WHERE seen_at < now() - keep_ids ORDER BY seen_at LIMIT batch
        FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS ids = ROW_COUNT;

    DELETE FROM @schema@.released WHERE saga_id = ANY (ARRAY(
        SELECT saga_id FROM @schema@.released WHERE at < now() - keep_steps ORDER BY at LIMIT batch));
    GET DIAGNOSTICS releases = ROW_COUNT;
    PERFORM @schema@.release_stragglers(), @schema@.drop_late_replies(batch);

    -- `length(direction) = 2` picks the `do` rows, in the words of the index barrier_age. With `= 'do'`,
    -- the planner could choose that index for any lookup of a `do` row.
    steps := ARRAY(
        SELECT step FROM @schema@.barrier b WHERE length(direction) = 2 AND touched_at < now() - keep_steps
        AND NOT EXISTS (SELECT FROM @schema@.barrier owed
            WHERE owed.step = b.step AND owed.state = 'deferred' AND NOT b.undone OFFSET 0)
        ORDER BY touched_at LIMIT batch FOR UPDATE SKIP LOCKED);
    IF cardinality(steps) > 0 THEN
        -- The first send was timed by another database's clock, so leave a margin.
        UPDATE @schema@.service SET barrier_horizon = greatest(barrier_horizon, now() - keep_steps * 0.9);
        DELETE FROM @schema@.barrier WHERE step = ANY (steps);
    END IF;

    SELECT count(@schema@.forget_saga(id)) INTO sagas FROM (
        SELECT id FROM @schema@.saga WHERE ended_at < now() - keep_sagas
        ORDER BY ended_at LIMIT batch FOR UPDATE SKIP LOCKED) old;

    DELETE FROM @schema@.audit WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.audit WHERE at < now() - interval '1 year' LIMIT batch));
    DELETE FROM @schema@.handler WHERE seen_at < now() - interval '30 days';
    DELETE FROM @schema@.failure WHERE seen_at < now() - interval '1 hour';
    PERFORM @schema@.prune_shared_lines(batch);
    RETURN greatest(ids, releases, cardinality(steps), sagas) = batch;
END $$;

-- Drops the events of sagas that are over, if no worker has their plan any more. A reply can come long
-- after its saga's version has left the code. One that holds locks, or may contradict a person, stays.
CREATE OR REPLACE FUNCTION @schema@.drop_late_replies(batch integer) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    long_ago timestamptz := now() - interval '1 minute';
    dropped bigint;
BEGIN
    DELETE FROM @schema@.inbox WHERE id = ANY (ARRAY(
        SELECT event.id FROM @schema@.ready_names() ready, LATERAL (
            SELECT id, saga_id, event_has_locks FROM @schema@.inbox i
            WHERE i.name = ready.name AND run_at <= long_ago AND claim IS NULL AND NOT suspect
            ORDER BY run_at LIMIT batch) event
        WHERE ready.name LIKE 'outbox.saga:%' AND event.saga_id IS NOT NULL
          AND (SELECT true FROM @schema@.handler h
              WHERE h.name = ready.name AND (seen_at > long_ago OR is_outdated)) IS NULL
          AND (SELECT s.ended_at IS NULL OR s.progress ? 'vouched' OR event.event_has_locks
               FROM @schema@.saga s WHERE s.id = event.saga_id) IS NOT TRUE));
    GET DIAGNOSTICS dropped = ROW_COUNT;
    PERFORM @schema@.count_dropped('late_reply', dropped);
END $$;
