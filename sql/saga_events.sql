-- Events that wait in the inbox for a worker with the saga's plan, and the signals that cause some of them.

-- Returns false if there is no such saga.
CREATE OR REPLACE FUNCTION @schema@.post_saga_event(
    the_saga uuid, kind text, about @schema@.call_id DEFAULT NULL, body bytea DEFAULT '', outcome text DEFAULT NULL,
    has_locks boolean DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    INSERT INTO @schema@.inbox (run_at, saga_id, event_kind, event_call, event_outcome, event_has_locks,
        sender, message_id, name, exchange, routing_key, headers, payload)
    SELECT clock_timestamp(), s.id, kind, about, outcome, has_locks,
        '', s.id, @schema@.plan_inbox(s.name, s.version), '', '', nullif(s.trace, '{}'), body
    FROM @schema@.saga s WHERE s.id = the_saga;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION @schema@.post_reply(
    call @schema@.call_id, outcome text, body bytea, has_locks boolean DEFAULT NULL
) RETURNS boolean LANGUAGE sql AS $$
    SELECT @schema@.post_saga_event((call).id, 'reply', call, body, outcome, has_locks)
$$;

-- Marks handled events as done, or fails the transaction if any of the claims no longer stands.
CREATE OR REPLACE FUNCTION @schema@.complete_saga_events(ids bigint[], claims uuid[])
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    removed integer;
BEGIN
    DELETE FROM @schema@.inbox WHERE id = ANY (ids) AND (claim = claims[array_position(ids, id)]) IS TRUE;
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed < cardinality(ids) THEN
        PERFORM @schema@.claim_lost();
    END IF;
END $$;

-- Whether two payloads say the same. JSON may differ in its spaces and in the order of its keys.
CREATE OR REPLACE FUNCTION @schema@.is_same_payload(one bytea, other bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF one = other THEN
        RETURN true;
    END IF;
    BEGIN
        RETURN convert_from(one, 'UTF8')::jsonb = convert_from(other, 'UTF8')::jsonb;
    EXCEPTION WHEN data_exception THEN
        RETURN false;
    END;
END $$;

-- Gives a saga the signal that one of its steps waits for, or will.
-- Returns `ok`, `no such saga`, `no such step`, `turned back` or `already signalled`.
--
-- The first signal wins. It is stored in the step's row of `saga_call` under the saga's lock, so the
-- winner is decided here, and not by the order in which workers read their events.
CREATE OR REPLACE FUNCTION @schema@.signal(saga text, key text, name text, payload bytea)
RETURNS text LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    s @schema@.saga;
    step_name text;
    step_index integer;
    phase jsonb;
    first_signal bytea;
BEGIN
    SELECT * INTO s FROM @schema@.saga found WHERE found.name = signal.saga AND found.key = signal.key FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 'no such saga';
    END IF;
    SELECT value ->> 'name', ordinality - 1 INTO step_name, step_index
    FROM @schema@.plan p, jsonb_array_elements(p.definition -> 'steps') WITH ORDINALITY
    WHERE p.name = s.name AND p.version = s.version AND value #>> '{action,signal}' = signal.name;
    IF NOT FOUND THEN
        RETURN 'no such step';
    END IF;
    PERFORM @schema@.check_payload(payload);

    phase := s.progress -> 'steps' -> step_index;
    first_signal := (SELECT c.payload FROM @schema@.saga_call c WHERE c.saga_id = s.id AND c.step = step_name);
    IF first_signal IS NOT NULL AND @schema@.is_same_payload(first_signal, payload) THEN
        RETURN 'ok';
    ELSIF s.progress ? 'undoing' THEN
        RETURN 'turned back';
    ELSIF first_signal IS NOT NULL
        OR s.progress -> 'vouched' @> jsonb_build_array(jsonb_build_object('step', step_index, 'ok', true))
            AND phase = '"done"'
    THEN
        RETURN 'already signalled';
    ELSIF phase = '"done"' THEN
        -- Release 0.1.0 kept no copy of the signal that it took, so this may well be a repeat.
        RETURN 'ok';
    END IF;

    INSERT INTO @schema@.saga_call (saga_id, step, payload) VALUES (s.id, step_name, payload)
    ON CONFLICT (saga_id, step) DO UPDATE SET payload = excluded.payload;
    -- For a step that is still ahead, wait_call posts it when the step begins.
    IF phase ? 'open' THEN
        PERFORM @schema@.post_reply(('saga', s.id, step_name, 'do', 0)::@schema@.call_id, 'ok', payload);
    END IF;
    RETURN 'ok';
END $$;
