-- Keeps the tables small and their plans sound.

CREATE INDEX saga_finished ON @schema@.saga (ended_at) WHERE ended_at IS NOT NULL;

-- Deletes one small batch of each kind of old record. Returns whether more may be left.
CREATE FUNCTION @schema@.prune(keep_ids interval, keep_steps interval, keep_sagas interval, batch integer)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    ids integer;
    steps text[];
    releases integer;
    sagas integer;
BEGIN
    DELETE FROM @schema@.seen WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.seen WHERE seen_at < now() - keep_ids ORDER BY seen_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS ids = ROW_COUNT;

    DELETE FROM @schema@.released WHERE saga_id = ANY (ARRAY(
        SELECT saga_id FROM @schema@.released WHERE at < now() - keep_steps ORDER BY at LIMIT batch));
    GET DIAGNOSTICS releases = ROW_COUNT;
    PERFORM @schema@.release_stragglers();

    steps := ARRAY(
        SELECT step FROM @schema@.barrier b WHERE length(direction) = 2 AND touched_at < now() - keep_steps
        AND NOT EXISTS (SELECT FROM @schema@.barrier owed WHERE owed.step = b.step AND owed.state = 'deferred' AND NOT b.undone OFFSET 0)
        ORDER BY touched_at LIMIT batch FOR UPDATE SKIP LOCKED);
    IF cardinality(steps) > 0 THEN
        -- The first send was timed by another database's clock, so leave a margin.
        UPDATE @schema@.service SET barrier_horizon = greatest(barrier_horizon, now() - keep_steps * 0.9);
        DELETE FROM @schema@.barrier WHERE step = ANY (steps);
    END IF;

    SELECT count(@schema@.forget_saga(id)) INTO sagas FROM (
        SELECT id FROM @schema@.saga WHERE ended_at < now() - keep_sagas
        ORDER BY ended_at LIMIT batch FOR UPDATE SKIP LOCKED) old;

    DELETE FROM @schema@.audit WHERE ctid = ANY (ARRAY(SELECT ctid FROM @schema@.audit WHERE at < now() - interval '1 year' LIMIT batch));
    DELETE FROM @schema@.handler WHERE seen_at < now() - interval '30 days';
    RETURN greatest(ids, releases, cardinality(steps), sagas) = batch;
END $$;

CREATE INDEX saga_unfinished ON @schema@.saga (name, version) WHERE state NOT IN ('completed', 'compensated');

-- Plans that unfinished sagas follow, and that no worker has had for half a minute.
CREATE FUNCTION @schema@.unserved_plans() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT format('%s version %s', p.name, p.version) FROM @schema@.plan p
    WHERE coalesce((SELECT seen_at FROM @schema@.handler WHERE name = @schema@.plan_inbox(p.name, p.version)), p.created_at)
            < now() - interval '30 seconds'
      AND (SELECT true FROM @schema@.saga s WHERE s.name = p.name AND s.version = p.version
           AND state NOT IN ('completed', 'compensated') ORDER BY s.name, s.version LIMIT 1);
END $$;

-- Since when the oldest message that is due has waited, in each direction.
CREATE FUNCTION @schema@.waiting_since(OUT pending timestamptz, OUT inbox timestamptz) LANGUAGE plpgsql STABLE AS $$
BEGIN
    pending := least(
        (SELECT created_at FROM @schema@.message WHERE due = '-infinity' ORDER BY due, position LIMIT 1),
        (SELECT due FROM @schema@.message WHERE due > '-infinity' AND due <= now() ORDER BY due, position LIMIT 1),
        (SELECT retry_at FROM @schema@.parked WHERE retry_at <= now() ORDER BY retry_at LIMIT 1));
    inbox := (SELECT min(since) FROM @schema@.ready_names() WHERE since <= now());
END $$;

-- Whatever is wrong now, and lasts until something changes. `status` shows these, and each raises an alert.
CREATE FUNCTION @schema@.troubles() RETURNS TABLE (reason text, name text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    waiting record := @schema@.waiting_since();
    long_ago timestamptz := now() - (SELECT alert_age FROM @schema@.service);
BEGIN
    RETURN QUERY SELECT troubled, '' FROM (VALUES
        ('broker_unreachable', (SELECT broker_lost_at < now() - interval '10 seconds' FROM @schema@.lease WHERE expires_at > now())),
        ('old_outbox', waiting.pending < long_ago),
        ('old_inbox', waiting.inbox < long_ago),
        ('dead_letters', EXISTS (SELECT FROM @schema@.dead_letter WHERE saga_id IS NULL)),
        ('stuck_sagas', (SELECT true FROM @schema@.saga WHERE state = 'stuck' ORDER BY created_at LIMIT 1)),
        ('webhook_failing', (SELECT webhook_is_failing FROM @schema@.service)),
        ('old_lock', (SELECT min(since) FROM @schema@.lock) < now() - interval '15 minutes')
    ) checks (troubled, present) WHERE present
    UNION ALL SELECT 'unserved_plan', * FROM @schema@.unserved_plans();
END $$;

DO $$
DECLARE
    target text;
BEGIN
    -- A queue's dead rows are counted, not taken as a share of the table. Truncating would lock writers out.
    FOREACH target IN ARRAY '{message,parked,blocked_key,inbox,saga_call,alert,lock}'::text[] LOOP
        EXECUTE format('ALTER TABLE @schema@.%I SET (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000,
            autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)', target);
    END LOOP;
    FOREACH target IN ARRAY '{seen,barrier,released,saga,saga_history,dead_letter}'::text[] LOOP
        EXECUTE format('ALTER TABLE @schema@.%I SET (autovacuum_vacuum_scale_factor = 0.02)', target);
    END LOOP;

    -- These tables swing between empty and huge faster than statistics follow, and a plan cached
    -- while one was empty would scan all of it. So our functions may plan only with indexes. The
    -- way to enqueue is left out, since writers would pay for the settings and it reads no such
    -- table; so are the inner functions of the busy paths, which inherit them.
    FOR target IN
        SELECT p.oid::regprocedure FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE pronamespace = '@schema@'::regnamespace AND lanname = 'plpgsql'
          AND proname NOT IN ('put', 'reject', 'send_reply', 'send_calls', 'remove_from_inbox') AND proname NOT LIKE 'check\_%'
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
            SET plan_cache_mode = force_generic_plan', target);
    END LOOP;
END $$;
