-- The barrier: a saga's step takes effect at most once, and never after its undo.
--
-- Commands can be duplicated, delayed and reordered. So a participant keeps a record of each step,
-- in the same transaction as the handler's writes, and looks at it before any handler runs.
--
-- A step has one row for each direction. Its `do` row is the lock for all of them. A row's state is:
--
--   none      nothing is known to have happened
--   ok        it succeeded, and `reply` has its answer
--   refused   it was refused, and `reply` has the reason
--   open      an external attempt began, so it may have had its effect
--   deferred  its handler committed, and the answer comes later
--   unknown   its record may have been pruned, or its handler ended its own transaction

-- The key of the advisory lock that stands in for a step's `do` row until that exists.
--
-- The usual call is a step's first, and succeeds at once. It takes this lock, and writes the row only at
-- its end, so that the row is written once. Whoever else makes the row must take the lock first.
CREATE OR REPLACE FUNCTION @schema@.new_step_lock(call @schema@.call_id) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(@schema@.barrier_key(call), 0);

-- The kit's one transaction would gather such locks without end, and it needs none.
CREATE OR REPLACE FUNCTION @schema@.lock_new_step(call @schema@.call_id) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN @schema@.is_under_kit() THEN true
    ELSE pg_advisory_xact_lock(@schema@.new_step_lock(call))::text = '' END;

-- Locks the record of a call's step, and returns the step's row and the call's own. Both are made
-- if they are missing.
CREATE OR REPLACE FUNCTION @schema@.lock_barrier(m @schema@.inbox) RETURNS @schema@.barrier[]
LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    first @schema@.barrier;
    own @schema@.barrier;
BEGIN
    PERFORM @schema@.lock_new_step(m.call)
    WHERE NOT EXISTS (SELECT FROM @schema@.barrier WHERE step = @schema@.barrier_key(m.call) AND direction = 'do');
    INSERT INTO @schema@.barrier (step, direction, state)
    VALUES (@schema@.barrier_key(m.call), 'do', CASE
        WHEN (SELECT @schema@.is_before(m.headers ->> 'outbox-first-sent', barrier_horizon) FROM @schema@.service)
        THEN 'unknown' ELSE 'none' END)
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now() RETURNING * INTO first;
    IF (m.call).direction = 'do' THEN
        RETURN ARRAY[first, first];
    END IF;
    INSERT INTO @schema@.barrier (step, direction, state) VALUES (first.step, (m.call).direction, 'none')
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now() RETURNING * INTO own;
    RETURN ARRAY[first, own];
END $$;

-- The barrier's rules, as a pure function: what to do with a call, given its step's row and its own.
CREATE OR REPLACE FUNCTION @schema@.verdict(
    first @schema@.barrier, own @schema@.barrier, generation integer, attempt_is_live boolean, expired boolean,
    released boolean
) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN (own).state = 'ok' THEN 'repeat'
    WHEN generation < (own).generation THEN 'ignore'
    WHEN (own).state = 'refused' AND generation = (own).generation THEN 'repeat'
    WHEN (own).direction = 'do' AND (first).undone THEN 'undone'
    WHEN (own).direction <> 'undo-again' AND released THEN 'released'
    WHEN (first).state = 'unknown' THEN 'pruned'
    WHEN (own).state = 'deferred' THEN 'ignore'
    WHEN attempt_is_live THEN 'wait'
    WHEN (own).direction <> 'do' AND (first).state IN ('none', 'refused') THEN 'nothing to undo'
    WHEN expired THEN 'expired'
    ELSE 'run'
END;

CREATE OR REPLACE FUNCTION @schema@.save_command(m @schema@.inbox)
RETURNS @schema@.saved_command LANGUAGE sql IMMUTABLE AS $$
    SELECT (m.sender, m.message_id, m.name, m.exchange, m.routing_key, m.content_type, m.headers, m.properties,
        m.payload)::@schema@.saved_command
$$;

-- The usual call is a saga's first for its step.
CREATE OR REPLACE FUNCTION @schema@.is_first_call(call @schema@.call_id) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (call).origin = 'saga' AND (call).direction = 'do' AND (call).generation = 0;

-- Has a row if the barrier knows nothing against such a call: `verdict` would let it run. Lock its new step first.
CREATE OR REPLACE FUNCTION @schema@.unopposed(call @schema@.call_id, headers jsonb, moment timestamptz)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true
    WHERE (SELECT true FROM @schema@.barrier WHERE step = @schema@.barrier_key(call) AND direction = 'do') IS NULL
      AND (SELECT true FROM @schema@.released WHERE saga_id = (call).id) IS NULL
      AND NOT @schema@.is_before(headers ->> 'outbox-first-sent', (SELECT barrier_horizon FROM @schema@.service))
      AND NOT @schema@.is_before(headers ->> 'outbox-expires', moment)
$$;

-- The first call in a handler's transaction. If it returns false, the row has been dealt with:
-- skip the handler and commit. With `external`, commit at once, and run the handler after that.
CREATE OR REPLACE FUNCTION @schema@.begin_handling(id bigint, claim uuid, external boolean DEFAULT false)
RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox;
    pair @schema@.barrier[];
    first @schema@.barrier;
    own @schema@.barrier;
    attempt_is_live boolean;
    verdict text;
    context text;
    moment timestamptz;
BEGIN
    SELECT * INTO m FROM @schema@.inbox i WHERE i.id = begin_handling.id;
    IF m.claim IS DISTINCT FROM claim THEN
        RETURN false;
    END IF;
    context := @schema@.adopt_context(m.headers);
    IF m.call IS NULL THEN
        RETURN true;
    END IF;

    IF NOT external AND @schema@.is_first_call(m.call) AND @schema@.lock_new_step(m.call) THEN
        moment := clock_timestamp();
        PERFORM @schema@.act_for(@schema@.lock_owner(m.call, m.headers), 'do', m.id)
        FROM @schema@.unopposed(m.call, m.headers, moment);
        IF FOUND THEN
            RETURN true;
        END IF;
    END IF;

    pair := @schema@.lock_barrier(m);
    first := pair[1];
    own := pair[2];
    attempt_is_live := (first.attempt IS NOT NULL OR own.attempt IS NOT NULL) AND EXISTS (
        SELECT FROM @schema@.barrier b WHERE b.step = first.step AND b.attempt <> m.id AND b.state = 'open'
        AND (SELECT i.claim IS NOT NULL AND i.run_at > clock_timestamp() FROM @schema@.inbox i WHERE i.id = b.attempt));
    verdict := @schema@.verdict(first, own, (m.call).generation, attempt_is_live,
        expired => @schema@.is_before(m.headers ->> 'outbox-expires', clock_timestamp()),
        released => EXISTS (SELECT FROM @schema@.released WHERE saga_id = (m.call).id));

    IF verdict IN ('run', 'nothing to undo') AND own.direction <> 'do' THEN
        UPDATE @schema@.barrier SET undone = true WHERE step = first.step AND direction = 'do';
    END IF;
    CASE verdict
    WHEN 'run' THEN
        IF external OR own.state = 'refused' OR own.direction <> 'do' THEN
            UPDATE @schema@.barrier
            SET generation = (m.call).generation, attempt = CASE WHEN external THEN m.id END,
                state = CASE WHEN external OR state = 'open' THEN 'open' ELSE 'none' END,
                saved_command = CASE WHEN external OR first.state <> 'ok' THEN @schema@.save_command(m) END
            WHERE step = own.step AND direction = own.direction;
        END IF;
        IF (m.call).origin = 'saga' THEN
            PERFORM @schema@.act_for(@schema@.lock_owner(m.call, m.headers), own.direction, m.id);
        END IF;
        RETURN true;
    WHEN 'wait' THEN
        PERFORM @schema@.put_back(id, claim, '250 milliseconds');
        RETURN false;
    WHEN 'repeat' THEN
        PERFORM @schema@.send_reply(m, own.state, own.content_type, own.reply);
    WHEN 'nothing to undo' THEN
        PERFORM @schema@.send_reply(m, 'ok', 'application/json', 'null');
    WHEN 'ignore' THEN
        NULL;
    ELSE
        PERFORM @schema@.send_reply(m, 'failed', 'text/plain', convert_to(CASE verdict
            WHEN 'undone' THEN 'the step came after its undo'
            WHEN 'released' THEN 'the step came after its saga had ended'
            WHEN 'pruned' THEN 'the step is older than this service''s records, or its handler '
                'ended its own transaction, so its outcome is unknown'
            ELSE 'the command expired before it could start' END, 'UTF8'));
    END CASE;
    PERFORM @schema@.remove_from_inbox(id, claim);
    RETURN false;
END $$;

-- The same for many external handlers. Returns the rows whose handlers should run.
CREATE OR REPLACE FUNCTION @schema@.begin_calls(ids bigint[], claims uuid[]) RETURNS bigint[]
LANGUAGE plpgsql @indexes_only@ @shared_waits@ AS $$
DECLARE
    moment timestamptz;
    first_calls bigint[] := ARRAY(
        SELECT i.id FROM unnest(ids, claims) held (id, claim), LATERAL (
            SELECT id, call FROM @schema@.inbox WHERE id = held.id AND (claim = held.claim) IS TRUE OFFSET 0) i
        WHERE CASE WHEN @schema@.is_first_call(i.call) THEN @schema@.lock_new_step(i.call) END);
    opened bigint[];
BEGIN
    moment := clock_timestamp();
    WITH records AS (
        INSERT INTO @schema@.barrier (step, direction, state, attempt, saved_command)
        SELECT @schema@.barrier_key(i.call), 'do', 'open', i.id, @schema@.save_command(i)
        FROM @schema@.inbox i, @schema@.unopposed(i.call, i.headers, moment) WHERE i.id = ANY (first_calls)
        ON CONFLICT DO NOTHING RETURNING attempt)
    SELECT coalesce(array_agg(attempt), '{}') INTO opened FROM records;
    IF cardinality(opened) = cardinality(ids) THEN
        RETURN opened;
    END IF;
    RETURN opened || ARRAY(
        SELECT id FROM unnest(ids, claims) held (id, claim)
        WHERE CASE WHEN id <> ALL (opened) THEN @schema@.begin_handling(id, claim, true) END);
END $$;

-- For a handler that has ended its own transaction, and so may have committed. Running the step or its
-- undo again could repeat that work, so the saga is left to a person.
CREATE OR REPLACE FUNCTION @schema@.mark_unknown(id bigint, claim uuid, error text) RETURNS void
LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
BEGIN
    IF m.event_kind = 'step' THEN
        PERFORM @schema@.post_reply(m.call, 'unknown', convert_to(error, 'UTF8'));
    ELSIF @schema@.saga_awaits(m.call) THEN
        PERFORM @schema@.lock_barrier(m);
        UPDATE @schema@.barrier SET state = 'unknown' WHERE step = @schema@.barrier_key(m.call) AND direction = 'do';
    END IF;
END $$;

-- For an undo's handler, which holds its step's row. Returns whether that step may still be answered.
--
-- A user's transaction that answers it waits for that row. If the handler also waits for that transaction,
-- the handler must give up before PostgreSQL picks a victim. So its waits for locks are cut short.
CREATE OR REPLACE FUNCTION @schema@.give_way_to_answer(undo @schema@.call_id) RETURNS boolean
LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    PERFORM FROM @schema@.barrier
    WHERE step = @schema@.barrier_key(undo) AND direction = 'do' AND (state IN ('open', 'deferred')) IS TRUE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM set_config('lock_timeout', greatest(1, setting::integer / 2)::text, true)
    FROM pg_settings WHERE name = 'deadlock_timeout';
    RETURN true;
END $$;
