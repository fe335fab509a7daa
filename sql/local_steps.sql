-- Direct steps: local steps whose writes commit together with their saga's move.
--
-- Such a step has run if, and only if, the saga's progress says so. So it needs no barrier, no reply and no
-- stored command. It is only an inbox row of the kind `step`, which gives it a claim, retries, and a place in
-- the line for a lock. Nothing can lose that row, so the step needs no deadline until a try has not succeeded.

-- With a `claim`, the row is claimed from the start. Each step has a transaction to itself, so few are posted at once.
CREATE OR REPLACE FUNCTION @schema@.post_local_step(
    its_call text, its_name text, its_headers jsonb, its_claim uuid, hold interval, OUT posted bigint, OUT me text
) LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    since timestamptz := CASE WHEN its_claim IS NOT NULL THEN moment END;
BEGIN
    INSERT INTO @schema@.inbox (run_at, claim, claimed_at, due_at, call, event_kind, sender, message_id, name,
        exchange, routing_key, headers, payload)
    SELECT moment + hold, its_claim, since, since, @schema@.split_call(its_call), 'step', s.name, its_call, its_name,
        'outbox.commands', s.name, its_headers, ''
    FROM @schema@.service s RETURNING id, sender INTO posted, me;
    IF NOT FOUND THEN
        RAISE 'outbox: the schema has lost its own rows, as after a TRUNCATE: call migrate' USING ERRCODE = 'OB004';
    END IF;
END $$;

-- In place of begin_handling. Returns the step's saga, which it does not lock.
CREATE OR REPLACE FUNCTION @schema@.begin_local_step(id bigint, claim uuid)
RETURNS SETOF @schema@.saga LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    the_saga uuid;
    acting text;
    context text;
BEGIN
    SELECT (call).id, @schema@.act_for(@schema@.lock_owner(call, headers), (call).direction, i.id),
        @schema@.adopt_context(headers)
    INTO the_saga, acting, context
    FROM @schema@.inbox i WHERE i.id = begin_local_step.id AND (i.claim = begin_local_step.claim) IS TRUE;
    IF NOT FOUND THEN
        PERFORM @schema@.claim_lost();
    END IF;
    RETURN QUERY SELECT * FROM @schema@.saga s WHERE s.id = the_saga;
END $$;

-- Locks a saga whose other steps may be ending at the same time. Fails with OB005 if it stays busy.
--
-- It polls, because a wait could be part of a deadlock, and PostgreSQL might then end a user's transaction.
CREATE OR REPLACE FUNCTION @schema@.lock_saga_if_soon_free(the_saga uuid) RETURNS SETOF @schema@.saga
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.run_deferred_checks();
    FOR try IN 1 .. 50 LOOP
        RETURN QUERY SELECT * FROM @schema@.lock_free_sagas(ARRAY[the_saga], any_size => true);
        IF FOUND THEN
            RETURN;
        END IF;
        PERFORM pg_sleep(0.001);
    END LOOP;
    RAISE 'outbox: another transaction is moving the saga' USING ERRCODE = 'OB005';
END $$;

-- A try of a local or external step has not succeeded. A direct step's `timeout` counts from the first such try.
--
-- With no timeout, the saga's data or closures are at fault. The row then counts as one of the saga's events.
-- So when its attempts run out, the saga gets stuck, and is not undone for a fault that a deploy can mend.
CREATE OR REPLACE FUNCTION @schema@.note_local_failure(id bigint, claim uuid, timeout interval)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    failed @schema@.inbox;
BEGIN
    UPDATE @schema@.inbox i SET saga_id = CASE WHEN timeout IS NULL THEN (call).id END
    WHERE i.id = note_local_failure.id AND (i.claim = note_local_failure.claim) IS TRUE RETURNING * INTO failed;
    IF failed.event_kind = 'step' AND timeout IS NOT NULL THEN
        INSERT INTO @schema@.saga_call AS c (saga_id, step, call, deadline)
        SELECT s.id, (failed.call).step, @schema@.format_call(failed.call),
            clock_timestamp() + note_local_failure.timeout
        FROM @schema@.read_saga((failed.call).id) s WHERE s.ended_at IS NULL
        ON CONFLICT ON CONSTRAINT saga_call_pkey DO UPDATE SET deadline = excluded.deadline, held_since = NULL
        WHERE c.deadline IS NULL;
    END IF;
END $$;
