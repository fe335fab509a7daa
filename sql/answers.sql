-- How a handler ends, and how a command's answer is recorded in the barrier and sent.

CREATE OR REPLACE FUNCTION @schema@.send_reply(m @schema@.inbox, outcome text, content_type text, body bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- An orchestrator with a relay is reached by its name. Any other sender is reached at its `reply_to`.
    to_service boolean := (m.call).origin = 'saga' AND m.sender <> '';
    reply_to text := m.properties ->> 'reply_to';
    owner uuid := @schema@.lock_owner(m.call, m.headers);
    to_ourselves boolean;
    has_locks boolean;
    headers jsonb;
BEGIN
    IF (m.call).direction = 'undo-again' THEN
        RETURN;
    END IF;
    SELECT to_service AND m.sender = name, coalesce(
        (SELECT true FROM @schema@.lock WHERE saga_id = owner LIMIT 1),
        (SELECT true FROM @schema@.held_release WHERE root_id = owner LIMIT 1))
    INTO to_ourselves, has_locks FROM @schema@.service;
    IF to_ourselves THEN
        PERFORM @schema@.post_reply(m.call, outcome, coalesce(body, ''), has_locks);
        RETURN;
    END IF;
    headers := jsonb_strip_nulls(jsonb_build_object('outbox-outcome', outcome, 'outbox-locks', has_locks,
        'traceparent', m.headers -> 'traceparent', 'tracestate', m.headers -> 'tracestate'));
    IF m.headers ? 'outbox-context' THEN
        headers := @schema@.with_context(headers, @schema@.context_of(m.headers));
    END IF;
    INSERT INTO @schema@.message (mandatory, name, exchange, routing_key, content_type, headers, properties, payload)
    VALUES (
        -- RabbitMQ's direct reply-to is no queue, so a mandatory message to it can be returned although it arrived.
        to_service OR NOT starts_with(reply_to, 'amq.rabbitmq.reply-to'),
        'outbox.reply',
        CASE WHEN to_service THEN 'outbox.commands' ELSE '' END,
        CASE WHEN to_service THEN m.sender ELSE reply_to END,
        content_type,
        headers,
        jsonb_strip_nulls(jsonb_build_object('plain_reply', nullif(NOT to_service, false),
            'correlation_id', coalesce(m.properties ->> 'correlation_id', m.message_id))),
        coalesce(body, ''));
END $$;

-- Records a call's outcome and sends its reply. Returns false if an earlier answer stands.
--
-- The first answer wins. There is one exception: a success is a fact, so it is recorded even after a
-- refusal or an undo. Then a person is alerted, and the undo runs again.
CREATE OR REPLACE FUNCTION @schema@.answer(m @schema@.inbox, outcome text, content_type text, body bytea)
RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    own @schema@.barrier := (@schema@.lock_barrier(m))[2];
    is_stale boolean := (m.call).generation < own.generation;
    was_refused boolean := own.state = 'refused' AND (m.call).generation <= own.generation;
    undo @schema@.saved_command;
BEGIN
    IF own.state = 'ok' OR outcome = 'refused' AND (own.state = 'unknown' OR is_stale OR was_refused) THEN
        IF own.state IN ('ok', 'refused') AND NOT is_stale THEN
            PERFORM @schema@.send_reply(m, own.state, own.content_type, own.reply);
        END IF;
        RETURN false;
    END IF;
    IF octet_length(body) > 1024 THEN
        PERFORM @schema@.check_payload(body);
    END IF;
    UPDATE @schema@.barrier b
    SET state = outcome, generation = greatest(generation, (m.call).generation), reply = body,
        content_type = answer.content_type, saved_command = CASE WHEN direction <> 'do'
            OR outcome <> 'ok' THEN saved_command END
    WHERE step = own.step AND direction = own.direction;
    PERFORM @schema@.send_reply(m, outcome, content_type, body);

    IF outcome = 'ok' AND own.direction = 'do' AND (own.undone OR was_refused) THEN
        INSERT INTO @schema@.alert (reason, name)
        VALUES ('late_success', m.name || ' (' || @schema@.format_call(m.call) || ')');
        undo := (SELECT saved_command FROM @schema@.barrier WHERE step = own.step AND direction = 'undo');
        IF undo.sender IS NOT NULL THEN
            INSERT INTO @schema@.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type,
                headers, properties, payload)
            VALUES (clock_timestamp(), ('saga', (m.call).id, (m.call).step, 'undo-again', 0)::@schema@.call_id,
                undo.sender, gen_random_uuid(), undo.name, undo.exchange, undo.routing_key, undo.content_type,
                undo.headers - 'outbox-expires', undo.properties, undo.payload);
        END IF;
    END IF;
    RETURN true;
END $$;

-- The last call in a handler's transaction: marks the row done, and sends the reply if one is wanted.
CREATE OR REPLACE FUNCTION @schema@.complete(
    id bigint, claim uuid, reply bytea DEFAULT 'null', content_type text DEFAULT 'application/json'
) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    -- To remove_from_inbox, a NULL claim means "unchecked". A caller's NULL must not pass for that.
    m @schema@.inbox := @schema@.remove_from_inbox(id, coalesce(claim, '00000000-0000-0000-0000-000000000000'));
BEGIN
    IF m.call IS NULL OR m.event_kind = 'step' THEN
        RETURN;
    END IF;
    -- The usual call: begin_handling has just found that the step has no record.
    IF @schema@.acting_inbox_id() = id AND @schema@.is_first_call(m.call)
        AND octet_length(reply) <= 1024 AND octet_length(content_type) <= 255
    THEN
        INSERT INTO @schema@.barrier (step, direction, state, reply, content_type)
        VALUES (@schema@.barrier_key(m.call), 'do', 'ok', complete.reply, complete.content_type) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            PERFORM @schema@.send_reply(m, 'ok', content_type, reply);
            RETURN;
        END IF;
    END IF;
    -- Only begin_handling can have written the record in this transaction, opened an attempt, or taken the lock.
    IF @schema@.acting_inbox_id() = id
        OR EXISTS (
            SELECT FROM @schema@.barrier WHERE step = @schema@.barrier_key(m.call) AND direction = (m.call).direction
            AND (touched_at = now() OR attempt IS NOT NULL))
        OR EXISTS (
            SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'
            AND (classid::bigint << 32 | objid::bigint) = @schema@.new_step_lock(m.call))
    THEN
        PERFORM @schema@.check_name('content_type', content_type), @schema@.answer(m, 'ok', content_type, reply);
    ELSE
        RAISE 'outbox: call @schema@.begin_handling first, in the same transaction, '
            'so that a command takes effect only once';
    END IF;
END $$;

-- `complete` for a row that needs no reply. A worker sends it together with its COMMIT, so it must fail if the handler
-- has ended the worker's transaction.
CREATE OR REPLACE FUNCTION @schema@.complete_event(id bigint, claim uuid) RETURNS void
LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    removed record;
BEGIN
    IF current_setting('outbox.worker', true) IS DISTINCT FROM 'on' THEN
        RAISE 'outbox: the handler ended its own transaction' USING ERRCODE = 'OB006';
    END IF;
    removed := @schema@.remove_from_inbox(id, claim);
END $$;

-- Records the successes of many external handlers. A NULL reply is deferred. With no replies, none is wanted.
CREATE OR REPLACE FUNCTION @schema@.complete_calls(ids bigint[], claims uuid[], replies bytea[]) RETURNS void
LANGUAGE plpgsql @indexes_only@ @shared_waits@ AS $$
BEGIN
    IF replies = '{}' THEN
        PERFORM @schema@.remove_all_from_inbox(ids, claims);
        RETURN;
    END IF;
    PERFORM CASE WHEN reply IS NULL THEN @schema@.defer(id, claim) ELSE @schema@.complete(id, claim, reply) END
    FROM unnest(ids, claims, replies) done (id, claim, reply);
END $$;

-- Records the successes of sagas' own external steps, in the transaction that moves those sagas. So it sends no reply.
-- Returns false if any is not simply the first answer of an open step. Then roll back, and complete each by itself.
CREATE OR REPLACE FUNCTION @schema@.complete_own_calls(ids bigint[], claims uuid[], replies bytea[])
RETURNS boolean LANGUAGE plpgsql @indexes_only@ @shared_waits@ AS $$
DECLARE
    answered integer;
BEGIN
    UPDATE @schema@.barrier b
    SET state = 'ok', reply = done.reply, content_type = 'application/json', saved_command = NULL
    FROM unnest(ids, replies) done (id, reply), LATERAL (
        SELECT @schema@.barrier_key(call) FROM @schema@.inbox WHERE id = done.id OFFSET 0) own (step)
    WHERE b.step = ANY (ARRAY[own.step])
      AND (b.direction = 'do' AND b.state = 'open' AND b.attempt = done.id AND b.generation = 0 AND NOT b.undone) IS TRUE;
    GET DIAGNOSTICS answered = ROW_COUNT;
    PERFORM @schema@.remove_all_from_inbox(ids, claims);
    RETURN answered = cardinality(ids);
END $$;

-- A business no. Call it after rolling the handler's transaction back.
CREATE OR REPLACE FUNCTION @schema@.refuse(id bigint, claim uuid, reason text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
BEGIN
    IF m.call IS NULL OR (m.call).direction = 'undo-again' THEN
        PERFORM @schema@.fail(id, claim, 'refused, with no sender waiting to hear it: ' || reason, max_attempts => 1);
    ELSIF m.event_kind = 'step' THEN
        PERFORM @schema@.send_reply(m, 'refused', 'text/plain', convert_to(left(reason, 2000), 'UTF8'));
        PERFORM @schema@.remove_from_inbox(id);
    ELSE
        -- Since the rollback, another copy may have run and deferred its answer.
        IF (@schema@.lock_barrier(m))[2].state <> 'deferred' THEN
            PERFORM @schema@.answer(m, 'refused', 'text/plain', convert_to(left(reason, 2000), 'UTF8'));
        END IF;
        PERFORM @schema@.remove_from_inbox(id);
    END IF;
END $$;

-- In place of `complete`: the handler's writes commit, and `reply` answers later.
CREATE OR REPLACE FUNCTION @schema@.defer(id bigint, claim uuid) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
BEGIN
    IF m.call IS NOT NULL THEN
        PERFORM @schema@.lock_barrier(m);
    END IF;
    -- Only an undo can run again, so only an undo needs its payload.
    IF (m.call).direction = 'do' THEN
        m.payload := '';
    END IF;
    UPDATE @schema@.barrier
    SET state = 'deferred', saved_command = @schema@.save_command(m), generation = (m.call).generation
    WHERE step = @schema@.barrier_key(m.call) AND direction = (m.call).direction AND state IN ('none', 'open');
    PERFORM @schema@.remove_from_inbox(id);
END $$;

-- Answers a deferred or external command. Returns false if it had its answer already.
CREATE OR REPLACE FUNCTION @schema@.reply(
    token text, outcome text DEFAULT 'ok', reply bytea DEFAULT 'null', content_type text DEFAULT 'application/json'
) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    own @schema@.barrier;
    m @schema@.inbox;
BEGIN
    IF (outcome IN ('ok', 'refused')) IS NOT TRUE THEN
        PERFORM @schema@.reject('outcome', 'must be ok or refused');
    END IF;
    PERFORM @schema@.check_name('content_type', content_type);
    m.call := CASE WHEN octet_length(token) <= 765 THEN @schema@.parse_call(token) END;
    IF m.call IS NOT NULL THEN
        -- Waits for a handler that has yet to commit its deferral.
        own := (@schema@.lock_barrier(m))[2];
    END IF;
    IF own.state = 'ok' THEN
        RETURN false;
    ELSIF (own.saved_command).sender IS NULL OR own.state = 'none' OR (m.call).generation > own.generation THEN
        PERFORM @schema@.reject('token',
            'names no command that waits for an answer: pass the reply token that its handler got');
    END IF;
    m.sender := (own.saved_command).sender;
    m.message_id := (own.saved_command).message_id;
    m.name := (own.saved_command).name;
    m.headers := (own.saved_command).headers;
    m.properties := (own.saved_command).properties;
    RETURN @schema@.answer(m, outcome, content_type, reply);
END $$;
