-- Handling a claimed row, behind the barrier that makes a saga's step take effect at most once,
-- and never after its undo.
--
-- A call is `saga:<saga id>:<step>:<direction>:<generation>`, or starts with `request:` for a
-- command from outside any saga. The direction is `do`, `undo`, or `undo-again`, which the barrier
-- itself sends when a step succeeds after its undo.

CREATE FUNCTION @schema@.is_saga_call(call text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN call ~ '^saga:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}:[^:]+:(do|undo|undo-again):[0-9]{1,9}$';

-- The step's `do` row is the lock for all of its directions.
CREATE TABLE @schema@.barrier (
    touched_at   timestamptz NOT NULL DEFAULT now(),
    -- The inbox row of the last external attempt. The attempt is live while that row is claimed.
    attempt      bigint,
    generation   integer NOT NULL DEFAULT 0,
    -- On the `do` row: an undo has begun.
    undone       boolean NOT NULL DEFAULT false,
    step         text COLLATE "C",
    direction    text COLLATE "C",
    -- none, ok or refused; or open: an external attempt began; deferred: the answer comes later;
    -- unknown: the record was pruned.
    state        text NOT NULL,
    content_type text,
    reply        bytea,
    -- Kept while an answer is owed, or an undo may have to run again.
    command      @schema@.inbox,
    PRIMARY KEY (step, direction)
);
-- The `do` rows, worded so that no lookup of one can be planned as a scan of this index.
CREATE INDEX barrier_age ON @schema@.barrier (touched_at) WHERE length(direction) = 2;

CREATE FUNCTION @schema@.step_of(call text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN split_part(call, ':', 2) || ':' || split_part(call, ':', 3);

CREATE FUNCTION @schema@.direction_of(call text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN split_part(call, ':', 4);

CREATE FUNCTION @schema@.generation_of(call text) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN split_part(call, ':', 5)::integer;

-- Whether a header has a time before `moment`. Times in our format sort as text, which cannot fail.
CREATE FUNCTION @schema@.is_before(header text, moment timestamptz) RETURNS boolean LANGUAGE sql STABLE
RETURN (header LIKE '____-__-__T__:__:__.______Z' AND header COLLATE "C" < @schema@.rfc3339(moment)) IS TRUE;

CREATE FUNCTION @schema@.send_reply(m @schema@.inbox, outcome text, content_type text, body bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    headers jsonb;
    by_saga boolean;
    by_own_saga boolean;
BEGIN
    SELECT m.call LIKE 'saga:%' AND m.sender <> '', m.call LIKE 'saga:%' AND m.sender = name,
        jsonb_strip_nulls(jsonb_build_object('outbox-outcome', outcome,
            'traceparent', m.headers -> 'traceparent', 'tracestate', m.headers -> 'tracestate',
            'outbox-locks', (SELECT true FROM @schema@.lock WHERE saga_id = split_part(m.call, ':', 2)::uuid LIMIT 1)))
    INTO by_saga, by_own_saga, headers FROM @schema@.service WHERE @schema@.direction_of(m.call) <> 'undo-again';
    IF by_own_saga THEN
        PERFORM @schema@.tell_saga(m.call, outcome, content_type, coalesce(body, ''), headers);
    ELSIF FOUND THEN
        -- A plain client's reply queue may be gone by now, and that is no fault of ours.
        INSERT INTO @schema@.message (mandatory, name, exchange, routing_key, content_type, headers, properties, payload)
        VALUES (by_saga, 'outbox.reply', CASE WHEN by_saga THEN 'outbox.commands' ELSE '' END,
            CASE WHEN by_saga THEN m.sender ELSE m.properties ->> 'reply_to' END, content_type, headers,
            jsonb_strip_nulls(jsonb_build_object('correlation_id', m.properties -> 'correlation_id')), coalesce(body, ''));
    END IF;
END $$;

-- Locks the record of a call's step, and returns the step's row and the call's own. Both are made
-- if they are missing.
CREATE FUNCTION @schema@.lock_barrier(m @schema@.inbox) RETURNS @schema@.barrier[] LANGUAGE plpgsql AS $$
DECLARE
    first @schema@.barrier;
    own @schema@.barrier;
BEGIN
    INSERT INTO @schema@.barrier (step, direction, state)
    VALUES (@schema@.step_of(m.call), 'do', CASE
        WHEN (SELECT @schema@.is_before(m.headers ->> 'outbox-first-sent', barrier_horizon) FROM @schema@.service)
        THEN 'unknown' ELSE 'none' END)
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now() RETURNING * INTO first;
    IF @schema@.direction_of(m.call) = 'do' THEN
        RETURN ARRAY[first, first];
    END IF;
    INSERT INTO @schema@.barrier (step, direction, state) VALUES (first.step, @schema@.direction_of(m.call), 'none')
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now() RETURNING * INTO own;
    RETURN ARRAY[first, own];
END $$;

-- The barrier's rules, as a pure function: what to do with a call, given its step's row and its own.
CREATE FUNCTION @schema@.verdict(
    first @schema@.barrier, own @schema@.barrier, generation integer, attempt_is_live boolean, expired boolean, released boolean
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

-- The first call in a handler's transaction. If it returns false, the row has been dealt with:
-- skip the handler and commit. With `external`, commit at once, and run the handler after that.
CREATE FUNCTION @schema@."begin"(id bigint, claim uuid, external boolean DEFAULT false)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
    pair @schema@.barrier[];
    first @schema@.barrier;
    own @schema@.barrier;
    verdict text;
BEGIN
    -- The usual call is a saga's first for its step, and nothing stands against it.
    INSERT INTO @schema@.barrier (step, direction, state)
    SELECT @schema@.step_of(i.call), 'do', 'none' FROM (
        SELECT call, headers FROM @schema@.inbox WHERE inbox.id = begin.id AND (inbox.claim = begin.claim) IS TRUE) i
    WHERE NOT external AND i.call LIKE 'saga:%:do:0'
      AND NOT @schema@.is_before(i.headers ->> 'outbox-first-sent', (SELECT barrier_horizon FROM @schema@.service))
      AND NOT @schema@.is_before(i.headers ->> 'outbox-expires', statement_timestamp())
      AND (SELECT true FROM @schema@.released WHERE saga_id = split_part(i.call, ':', 2)::uuid) IS NULL
    ON CONFLICT DO NOTHING RETURNING @schema@.act_for('saga:' || step || ':do:0', begin.id) INTO verdict;
    IF FOUND THEN
        RETURN true;
    END IF;
    SELECT * INTO m FROM @schema@.inbox i WHERE i.id = begin.id;
    IF m.claim IS DISTINCT FROM claim THEN
        RETURN false;
    ELSIF m.call IS NULL THEN
        RETURN true;
    END IF;
    pair := @schema@.lock_barrier(m);
    first := pair[1];
    own := pair[2];
    verdict := @schema@.verdict(first, own, @schema@.generation_of(m.call),
        (first.attempt IS NOT NULL OR own.attempt IS NOT NULL) AND EXISTS (
            SELECT FROM @schema@.barrier b WHERE b.step = first.step AND b.attempt <> m.id AND b.state = 'open'
            AND (SELECT i.claim IS NOT NULL AND i.run_at > clock_timestamp() FROM @schema@.inbox i WHERE i.id = b.attempt)),
        @schema@.is_before(m.headers ->> 'outbox-expires', clock_timestamp()),
        EXISTS (SELECT FROM @schema@.released WHERE saga_id = split_part(m.call, ':', 2)::uuid));

    IF verdict IN ('run', 'nothing to undo') AND own.direction <> 'do' THEN
        UPDATE @schema@.barrier SET undone = true WHERE step = first.step AND direction = 'do';
    END IF;
    CASE verdict
    WHEN 'run' THEN
        IF external OR own.state = 'refused' OR own.direction <> 'do' THEN
            UPDATE @schema@.barrier
            SET generation = @schema@.generation_of(m.call), attempt = CASE WHEN external THEN m.id END,
                state = CASE WHEN external OR state = 'open' THEN 'open' ELSE 'none' END,
                command = CASE WHEN external OR first.state <> 'ok' THEN m END
            WHERE step = own.step AND direction = own.direction;
        END IF;
        IF m.call LIKE 'saga:%' THEN
            PERFORM @schema@.act_for(m.call, m.id);
        END IF;
        RETURN true;
    WHEN 'wait' THEN
        PERFORM @schema@.postpone(id, claim, '250 milliseconds');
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
            WHEN 'pruned' THEN 'the step is older than this service''s records, so its outcome is unknown'
            ELSE 'the command expired before it could start' END, 'UTF8'));
    END CASE;
    PERFORM @schema@.remove_from_inbox(id, claim);
    RETURN false;
END $$;

-- Records a call's outcome and sends its reply, unless it has one already. Returns whether it did.
CREATE FUNCTION @schema@.answer(m @schema@.inbox, outcome text, content_type text, body bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    pair @schema@.barrier[] := @schema@.lock_barrier(m);
    first @schema@.barrier := pair[1];
    own @schema@.barrier := pair[2];
    undo @schema@.inbox;
BEGIN
    -- A success is a fact, so it is recorded even over a refusal or an undo.
    IF own.state = 'ok' OR outcome = 'refused' AND (own.state = 'unknown'
        OR @schema@.generation_of(m.call) < own.generation
        OR own.state = 'refused' AND @schema@.generation_of(m.call) = own.generation)
    THEN
        IF own.state IN ('ok', 'refused') AND @schema@.generation_of(m.call) >= own.generation THEN
            PERFORM @schema@.send_reply(m, own.state, own.content_type, own.reply);
        END IF;
        RETURN false;
    END IF;
    IF octet_length(body) > 1024 THEN
        PERFORM @schema@.check_payload(body);
    END IF;
    UPDATE @schema@.barrier b
    SET state = outcome, generation = greatest(generation, @schema@.generation_of(m.call)), reply = body,
        content_type = answer.content_type, command = CASE WHEN direction <> 'do' OR outcome <> 'ok' THEN command END
    WHERE step = own.step AND direction = own.direction;
    PERFORM @schema@.send_reply(m, outcome, content_type, body);

    IF outcome = 'ok' AND own.direction = 'do' AND (own.undone OR own.state = 'refused' AND own.generation >= @schema@.generation_of(m.call)) THEN
        INSERT INTO @schema@.alert (reason, name) VALUES ('late_success', m.name || ' (' || m.call || ')');
        SELECT (command).* INTO undo FROM @schema@.barrier WHERE step = own.step AND direction = 'undo';
        IF undo.call IS NOT NULL THEN
            INSERT INTO @schema@.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type,
                headers, properties, payload)
            VALUES (clock_timestamp(), format('saga:%s:undo-again:0', own.step), undo.sender, gen_random_uuid(), undo.name,
                undo.exchange, undo.routing_key, undo.content_type, undo.headers - 'outbox-expires', undo.properties,
                undo.payload);
        END IF;
    END IF;
    RETURN true;
END $$;

-- The last call in a handler's transaction: marks the row done, and sends the reply if one is wanted.
CREATE FUNCTION @schema@.complete(id bigint, claim uuid, reply bytea DEFAULT 'null', content_type text DEFAULT 'application/json')
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- A NULL claim must not pass for none.
    m @schema@.inbox := @schema@.remove_from_inbox(id, coalesce(claim, '00000000-0000-0000-0000-000000000000'));
BEGIN
    IF m.call IS NULL THEN
        RETURN;
    END IF;
    -- The usual call: @schema@.begin has just made its record, and nothing else has happened to it.
    UPDATE @schema@.barrier b SET state = 'ok', reply = complete.reply, content_type = complete.content_type
    WHERE step = @schema@.step_of(m.call) AND direction = 'do' AND (m.call LIKE '%:do:0' AND state = 'none' AND NOT undone
        AND touched_at = now() AND octet_length(complete.reply) <= 1024 AND octet_length(complete.content_type) <= 255) IS TRUE;
    IF FOUND THEN
        PERFORM @schema@.send_reply(m, 'ok', content_type, reply);
    -- Only @schema@.begin can have written the record in this transaction, or opened an attempt.
    ELSIF EXISTS (
        SELECT FROM @schema@.barrier WHERE step = @schema@.step_of(m.call) AND direction = @schema@.direction_of(m.call)
        AND (touched_at = now() OR attempt IS NOT NULL))
    THEN
        PERFORM @schema@.check_name('content_type', content_type), @schema@.answer(m, 'ok', content_type, reply);
    ELSE
        RAISE 'outbox: call @schema@.begin first, in the same transaction, so that a command takes effect only once';
    END IF;
END $$;

-- A business no. Call it after rolling the handler's transaction back.
CREATE FUNCTION @schema@.refuse(id bigint, claim uuid, reason text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
BEGIN
    IF m.call IS NULL OR @schema@.direction_of(m.call) = 'undo-again' THEN
        PERFORM @schema@.fail(id, claim, 'refused, with no sender waiting to hear it: ' || reason, max_attempts => 1);
    ELSE
        -- Since the rollback, another copy may have run and deferred its answer.
        IF (@schema@.lock_barrier(m))[2].state <> 'deferred' THEN
            PERFORM @schema@.answer(m, 'refused', 'text/plain', convert_to(left(reason, 2000), 'UTF8'));
        END IF;
        PERFORM @schema@.remove_from_inbox(id);
    END IF;
END $$;

-- In place of @schema@.complete: the handler's writes commit, and @schema@.reply answers later.
CREATE FUNCTION @schema@.defer(id bigint, claim uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
BEGIN
    m.payload := '';
    UPDATE @schema@.barrier SET state = 'deferred', command.call = m.call, command.sender = m.sender, command.name = m.name,
        command.properties = m.properties, command.headers = m.headers, generation = @schema@.generation_of(m.call)
    WHERE step = @schema@.step_of(m.call) AND direction = @schema@.direction_of(m.call) AND state IN ('none', 'open');
    PERFORM @schema@.remove_from_inbox(id);
END $$;

-- Answers a deferred or external command. Returns false if it had its answer already.
CREATE FUNCTION @schema@.reply(token text, outcome text DEFAULT 'ok', reply bytea DEFAULT 'null', content_type text DEFAULT 'application/json')
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    own @schema@.barrier;
    m @schema@.inbox;
BEGIN
    IF (outcome IN ('ok', 'refused')) IS NOT TRUE THEN
        PERFORM @schema@.reject('outcome', 'must be ok or refused');
    END IF;
    PERFORM @schema@.check_name('content_type', content_type);
    -- Waits for a handler that has yet to commit its deferral.
    INSERT INTO @schema@.barrier (step, direction, state) VALUES (left(@schema@.step_of(token), 255), 'do', 'none')
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now();
    SELECT * INTO own FROM @schema@.barrier WHERE step = @schema@.step_of(token) AND direction = @schema@.direction_of(token);
    IF own.state = 'ok' THEN
        RETURN false;
    END IF;
    m := own.command;
    IF m.call IS NULL OR own.state = 'none' OR token !~ ':[0-9]{1,9}$' OR @schema@.generation_of(token) > own.generation THEN
        PERFORM @schema@.reject('token', 'names no command that waits for an answer: pass the reply token that its handler got');
    END IF;
    m.call := token;
    RETURN @schema@.answer(m, outcome, content_type, reply);
END $$;
