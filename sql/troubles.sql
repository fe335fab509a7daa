-- What is wrong now, for `status` and for alerts.

-- Plans that unfinished sagas follow, and that no worker has had for half a minute.
CREATE OR REPLACE FUNCTION @schema@.unserved_plans() RETURNS SETOF text LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY SELECT format('%s version %s', p.name, p.version) FROM @schema@.plan p
    WHERE coalesce(
            (SELECT seen_at FROM @schema@.handler WHERE name = @schema@.plan_inbox(p.name, p.version)), p.created_at)
            < now() - interval '30 seconds'
      AND (SELECT true FROM @schema@.saga s WHERE s.name = p.name AND s.version = p.version
           AND state NOT IN ('completed', 'compensated') ORDER BY s.name, s.version LIMIT 1);
END $$;

-- The message that has been due to be published for longest, and what it waits for.
CREATE OR REPLACE FUNCTION @schema@.oldest_in_outbox(OUT since timestamptz, OUT cause text)
LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    SELECT due_since, format('the oldest, %s, %s', coalesce(name, routing_key), state) INTO since, cause FROM (
        (SELECT created_at, name, routing_key, 'is unsent' FROM @schema@.message
         WHERE due = '-infinity' ORDER BY due, position LIMIT 1)
        UNION ALL
        (SELECT due, name, routing_key, 'is unsent' FROM @schema@.message
         WHERE due > '-infinity' AND due <= now() ORDER BY due, position LIMIT 1)
        UNION ALL
        -- A message that was delayed or replayed is younger than the index says, so look at more than one.
        (SELECT greatest(created_at, due), name, routing_key,
             CASE WHEN retry_at IS NULL THEN 'is behind a failed message of its key' ELSE 'is being retried' END
         FROM @schema@.parked WHERE state = 'pending' ORDER BY created_at LIMIT 1000)
    ) candidate (due_since, name, routing_key, state) WHERE due_since <= now() ORDER BY due_since LIMIT 1;
END $$;

-- For each name in the inbox, since when its oldest message has been due, and what that waits for.
-- A row is in one of three indexes: ready, claimed, or else waiting with a `due_at`.
CREATE OR REPLACE FUNCTION @schema@.oldest_in_inbox() RETURNS TABLE (its_name text, since timestamptz, cause text)
LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (name) name, due_since, 'the oldest ' || coalesce(state, CASE
        WHEN @schema@.is_paused(name) OR @schema@.is_paused(@schema@.successor_of(name))
        THEN 'is paused, until someone runs `outbox-relay resume` with its name'
        WHEN NOT EXISTS (
            SELECT FROM @schema@.handler h
            WHERE h.name IN (candidate.name, @schema@.successor_of(candidate.name)) AND seen_at > now() - interval '5 seconds')
        THEN 'has no live worker'
        WHEN @schema@.is_controlled(name) OR @schema@.is_controlled(@schema@.successor_of(name))
            THEN 'waits for its turn under the limit of its name'
        ELSE 'waits for its turn' END)
        || CASE WHEN has_followers THEN ', and more of its key wait behind it' ELSE '' END
    FROM (
        SELECT ready.since, ready.name, NULL, false FROM @schema@.ready_names() ready
        UNION ALL
        SELECT coalesce(due_at, received_at), name, CASE WHEN run_at > now() THEN 'is in its handler' END,
            next IS NOT NULL
        FROM @schema@.inbox WHERE claim IS NOT NULL OR suspect
        UNION ALL
        (SELECT due_at, name, CASE
             WHEN run_at IS NULL THEN 'is behind an earlier message of its key'
             WHEN error IS NOT NULL THEN 'is being retried'
             WHEN run_at > now() THEN 'waits for a lock or another transaction' END,
             next IS NOT NULL AND run_at IS NOT NULL
         FROM @schema@.inbox WHERE due_at IS NOT NULL AND claim IS NULL AND NOT dead ORDER BY due_at LIMIT 200)
    ) candidate (due_since, name, state, has_followers)
    WHERE due_since <= now() ORDER BY name, due_since, state LIKE 'is behind%' NULLS FIRST;
END $$;

-- Who has locked one of our tables against readers, as VACUUM FULL does.
CREATE OR REPLACE FUNCTION @schema@.table_lock() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('the process %s has locked the table %s', pid, relation::regclass)
    FROM pg_locks JOIN pg_class ON pg_class.oid = relation
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relnamespace = '@schema@'::regnamespace AND relkind = 'r' AND mode = 'AccessExclusiveLock'
    ORDER BY granted DESC LIMIT 1
$$;

-- Says that something has been failing for `lasting`. Repeat it every few seconds, or it counts as over.
CREATE OR REPLACE FUNCTION @schema@.report_failure(reason text, name text, error text, lasting interval)
RETURNS void LANGUAGE sql @brief_waits@ AS $$
    INSERT INTO @schema@.failure AS f (reason, name, error, since, seen_at)
    VALUES (reason, name, left(error, 500), now() - lasting, now())
    ON CONFLICT ON CONSTRAINT failure_pkey DO UPDATE
    SET error = excluded.error, seen_at = now(),
        -- The failure may have begun under another relay.
        since = least(excluded.since, CASE WHEN f.seen_at > now() - interval '10 seconds' THEN f.since END)
$$;

-- One of the checks behind `troubles`.
CREATE OR REPLACE FUNCTION @schema@.troubles_of(subject text)
RETURNS TABLE (reason text, name text, detail text) LANGUAGE plpgsql STABLE @indexes_only@ AS $$
DECLARE
    alert_age interval := (SELECT alert_age FROM @schema@.service);
BEGIN
    CASE subject
    WHEN 'relay' THEN
        RETURN QUERY SELECT found.reason, '', found.detail FROM @schema@.lease, LATERAL (VALUES
            ('broker_unreachable', broker_error, broker_lost_at < now() - interval '10 seconds'),
            ('name_in_use', NULL, rival_since IS NOT NULL)
        ) found (reason, detail, is_present) WHERE is_present AND @schema@.is_unexpired(expires_at)
        UNION ALL SELECT 'webhook_failing', '', NULL FROM @schema@.service WHERE webhook_is_failing
        UNION ALL (
            SELECT f.reason, f.name, error FROM @schema@.failure f
            WHERE seen_at BETWEEN now() - interval '10 seconds' AND clock_timestamp()
              -- A duty may fail for a moment, as in a failover. The other failures have lasted already.
              AND (f.reason <> 'duty_failing' OR since < now() - least(alert_age / 2, '1 minute'))
              -- The duties that fail for want of the broker are one trouble.
              AND NOT (starts_with(error, 'cannot connect to AMQP_URL')
                  AND (SELECT broker_error IS NOT NULL FROM @schema@.lease))
            LIMIT 50);
    WHEN 'outbox' THEN
        RETURN QUERY SELECT 'old_outbox', '', cause FROM @schema@.oldest_in_outbox() WHERE since < now() - alert_age;
    WHEN 'schedules' THEN
        RETURN QUERY
        (SELECT 'failing_schedule', r.name COLLATE "default", error FROM @schema@.recurring r WHERE error IS NOT NULL
         ORDER BY r.name LIMIT 20)
        UNION ALL
        (SELECT 'late_schedule', r.name COLLATE "default", NULL FROM @schema@.recurring r
         WHERE look_at < now() - alert_age ORDER BY look_at LIMIT 1);
    WHEN 'inbox' THEN
        -- Each name is a trouble of its own, so that one that is known hides no other.
        RETURN QUERY (
            SELECT 'old_inbox', its_name COLLATE "default", cause FROM @schema@.oldest_in_inbox()
            WHERE since < now() - alert_age LIMIT 20)
        UNION ALL (
            SELECT 'outdated_worker', ready.name, NULL FROM @schema@.ready_names() ready
            JOIN @schema@.handler h ON h.name = ready.name
            WHERE h.is_outdated AND ready.since < now() - interval '30 seconds' LIMIT 20);
    WHEN 'dead letters' THEN
        RETURN QUERY SELECT 'dead_letters', '', NULL FROM @schema@.dead_letter WHERE saga_id IS NULL LIMIT 1;
    WHEN 'sagas' THEN
        RETURN QUERY
        (SELECT 'stuck_sagas', '', NULL FROM @schema@.saga WHERE state = 'stuck' ORDER BY created_at LIMIT 1)
        UNION ALL SELECT 'unserved_plan', plan, NULL FROM @schema@.unserved_plans() plan
        UNION ALL (
            SELECT DISTINCT 'undecodable_saga', format('%s version %s', s.name, s.version), NULL FROM (
                SELECT saga_id, error FROM @schema@.inbox
                WHERE error IS NOT NULL AND NOT dead ORDER BY id DESC LIMIT 1000
            ) failing, @schema@.read_saga(failing.saga_id) s
            WHERE failing.saga_id IS NOT NULL AND starts_with(error, 'cannot decode the saga''s data') LIMIT 20)
        UNION ALL (SELECT 'late_timers', '', NULL FROM @schema@.earliest_calls(1, now() - alert_age) LIMIT 1)
        UNION ALL SELECT 'old_lock', '', NULL
        WHERE (SELECT min(since) FROM @schema@.lock) < now() - interval '15 minutes';
    END CASE;
END $$;

-- Whatever is wrong now, and lasts until something changes. `status` shows these, and each raises an alert.
-- A check that fails, as on a locked table, gives the reason `unchecked`, and the other checks still run.
CREATE OR REPLACE FUNCTION @schema@.troubles() RETURNS TABLE (reason text, name text, detail text)
LANGUAGE plpgsql STABLE SET lock_timeout = '300ms' AS $$
BEGIN
    FOREACH name IN ARRAY '{relay,outbox,schedules,inbox,dead letters,sagas}'::text[] LOOP
        BEGIN
            RETURN QUERY SELECT * FROM @schema@.troubles_of(name);
        EXCEPTION WHEN OTHERS THEN
            RETURN QUERY
            SELECT 'unchecked', name, coalesce(CASE SQLSTATE WHEN '55P03' THEN @schema@.table_lock() END, SQLERRM);
        END;
    END LOOP;
END $$;
