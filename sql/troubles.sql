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

-- Since when the oldest message that is due has waited, in each direction.
CREATE OR REPLACE FUNCTION @schema@.waiting_since(OUT pending timestamptz, OUT inbox timestamptz)
    LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    pending := least(
        (SELECT created_at FROM @schema@.message WHERE due = '-infinity' ORDER BY due, position LIMIT 1),
        (SELECT due FROM @schema@.message WHERE due > '-infinity' AND due <= now() ORDER BY due, position LIMIT 1),
        (SELECT retry_at FROM @schema@.parked WHERE retry_at <= now() ORDER BY retry_at LIMIT 1));
    inbox := (SELECT min(since) FROM @schema@.ready_names() WHERE since <= now());
END $$;

-- Whatever is wrong now, and lasts until something changes. `status` shows these, and each raises an alert.
CREATE OR REPLACE FUNCTION @schema@.troubles()
RETURNS TABLE (reason text, name text) LANGUAGE plpgsql STABLE @indexes_only@ AS $$
DECLARE
    waiting record := @schema@.waiting_since();
    long_ago timestamptz := now() - (SELECT alert_age FROM @schema@.service);
BEGIN
    RETURN QUERY SELECT troubled, '' FROM (VALUES
        ('broker_unreachable',
        (SELECT broker_lost_at < now() - interval '10 seconds' FROM @schema@.lease WHERE expires_at > now())),
        ('name_in_use', (SELECT rival_since IS NOT NULL FROM @schema@.lease WHERE expires_at > now())),
        ('old_outbox', waiting.pending < long_ago), ('old_inbox', waiting.inbox < long_ago),
        ('dead_letters', EXISTS (SELECT FROM @schema@.dead_letter WHERE saga_id IS NULL)),
        ('stuck_sagas', (SELECT true FROM @schema@.saga WHERE state = 'stuck' ORDER BY created_at LIMIT 1)),
        ('webhook_failing', (SELECT webhook_is_failing FROM @schema@.service)),
        ('old_lock', (SELECT min(since) FROM @schema@.lock) < now() - interval '15 minutes')
    ) checks (troubled, present) WHERE present
    UNION ALL SELECT 'unserved_plan', * FROM @schema@.unserved_plans()
    UNION ALL (
        SELECT 'outdated_worker', ready.name FROM @schema@.ready_names() ready
        JOIN @schema@.handler h ON h.name = ready.name
        WHERE h.is_outdated AND ready.since < now() - interval '30 seconds' LIMIT 20);
END $$;
