-- Starting, reading and locking sagas. Their moves are decided in Rust, by one function: saga/transition/.
--
-- Lock order. A user's transaction may update its own rows and lock a saga, in either order. So a
-- worker never runs the user's SQL while it holds a saga's row, and never waits for that row afterwards.

CREATE OR REPLACE FUNCTION @schema@.find_saga(name text, key text)
RETURNS SETOF @schema@.saga LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY SELECT * FROM @schema@.saga s WHERE s.name = find_saga.name AND s.key = find_saga.key;
END $$;

-- The number of a saga's last move, by which a person's action names what they saw.
CREATE OR REPLACE FUNCTION @schema@.last_move(the_saga uuid) RETURNS bigint LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN coalesce((SELECT max(line) FROM @schema@.saga_history WHERE saga_id = the_saga), 0);
END $$;

CREATE OR REPLACE FUNCTION @schema@.lock_saga(the_saga uuid)
RETURNS SETOF @schema@.saga LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    IF @schema@.acting_stage() = 'end:' || the_saga THEN
        PERFORM @schema@.reject('the saga', 'has ended: its own hook cannot move it');
    ELSIF (SELECT event_kind = 'step' AND (call).id = the_saga FROM @schema@.inbox WHERE id = @schema@.acting_inbox_id())
    THEN
        PERFORM @schema@.reject('the saga', 'cannot be moved by its own local step: refuse that step instead');
    END IF;
    RETURN QUERY SELECT * FROM @schema@.saga WHERE id = the_saga FOR UPDATE;
END $$;

-- Locks sagas for moves that share a transaction. It leaves out those that are busy, or too large for a batch.
CREATE OR REPLACE FUNCTION @schema@.lock_free_sagas(ids uuid[], any_size boolean DEFAULT false)
RETURNS SETOF @schema@.saga LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    -- A worker keeps the data of a saga that has items.
    RETURN QUERY SELECT * FROM @schema@.saga WHERE id = ANY (ids)
    AND (any_size OR octet_length(data) <= 32768 OR progress ? 'items') FOR UPDATE SKIP LOCKED;
END $$;

-- Reads a saga without its row lock, for a move that may run a hook.
--
-- Workers still take turns, so that two of them do not run the same hook side by side. They do so
-- through an advisory lock, which no user's transaction takes. Its first half spells "outb".
CREATE OR REPLACE FUNCTION @schema@.read_saga_in_turn(the_saga uuid) RETURNS SETOF @schema@.saga
LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1869968482, uuid_hash(the_saga));
    RETURN QUERY SELECT * FROM @schema@.saga WHERE id = the_saga;
END $$;

CREATE OR REPLACE FUNCTION @schema@.read_saga(the_saga uuid) RETURNS SETOF @schema@.saga
LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY SELECT * FROM @schema@.saga WHERE id = the_saga;
END $$;

CREATE OR REPLACE FUNCTION @schema@.read_items(the_saga uuid, loop_path text, first integer, last integer)
RETURNS SETOF @schema@.saga_item LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY SELECT * FROM @schema@.saga_item WHERE saga_id = the_saga AND step = loop_path
    AND number BETWEEN first AND last;
END $$;

-- A saga's history, oldest first. `line` is the number of the move.
CREATE OR REPLACE FUNCTION @schema@.history(the_saga uuid)
RETURNS TABLE (line bigint, at timestamptz, step text, event text, detail text)
LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY SELECT h.line, h.at, l.step, l.event, l.detail FROM @schema@.saga_history h, LATERAL (
        SELECT h.step, h.event, h.detail, 0::bigint
        UNION ALL
        SELECT * FROM ROWS FROM (jsonb_to_recordset(h.more) AS (step text, event text, detail text)) WITH ORDINALITY
    ) l (step, event, detail, place)
    WHERE h.saga_id = the_saga ORDER BY h.line, l.place;
END $$;

-- Stores a plan, or gives the stored one these timings. Returns false if it has other steps.
--
-- Workers follow their own plan. The stored one serves the relay's timers and a person's actions.
-- Those must know whether any release reads a step's reply, so `reads_reply` is never switched off.
CREATE OR REPLACE FUNCTION @schema@.register_plan(plan_name text, plan_version integer, plan_shape text, plan jsonb)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stored @schema@.plan;
BEGIN
    INSERT INTO @schema@.plan (name, version, shape, definition) VALUES (plan_name, plan_version, plan_shape, plan)
    ON CONFLICT DO NOTHING;
    LOOP
        SELECT * INTO stored FROM @schema@.plan p WHERE p.name = plan_name AND p.version = plan_version;
        IF stored.shape IS DISTINCT FROM plan_shape THEN
            RETURN false;
        END IF;
        FOR i IN 0 .. jsonb_array_length(plan -> 'steps') - 1 LOOP
            IF stored.definition -> 'steps' -> i -> 'reads_reply' = 'true' THEN
                plan := jsonb_set(plan, ARRAY['steps', i::text, 'reads_reply'], 'true');
            END IF;
        END LOOP;
        EXIT WHEN plan = stored.definition;
        UPDATE @schema@.plan p SET definition = register_plan.plan
        WHERE p.name = plan_name AND p.version = plan_version AND p.definition = stored.definition;
    END LOOP;
    RETURN true;
END $$;

-- The schema of release 0.1.0 has a start_saga too, which would ignore a first move's items and local steps.
-- A start also calls this, and so fails on that schema.
CREATE OR REPLACE FUNCTION @schema@.has_saga_trees() RETURNS boolean LANGUAGE sql IMMUTABLE RETURN true;

-- Inserts a saga with its first move. Returns NULL, or as JSON why it did not.
CREATE OR REPLACE FUNCTION @schema@.start_saga(
    the_saga uuid, plan_name text, plan_version integer, plan_shape text, plan text, the_key text,
    first_step text, first_progress jsonb, first_data text, its_trace jsonb, moves jsonb, payloads bytea[]
) RETURNS text LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    stored text;
    existing text;
BEGIN
    LOOP
        SELECT shape INTO stored FROM @schema@.plan WHERE name = plan_name AND version = plan_version;
        EXIT WHEN FOUND;
        INSERT INTO @schema@.plan (name, version, shape, definition)
        VALUES (plan_name, plan_version, plan_shape, plan::jsonb)
        ON CONFLICT DO NOTHING;
    END LOOP;
    IF stored <> plan_shape THEN
        RETURN '"other_shape"';
    ELSIF @schema@.has_context() OR its_trace ? 'outbox-inherit' THEN
        its_trace := @schema@.in_context(its_trace);
        -- The first move was decided before the context was known.
        moves := moves || coalesce((
            SELECT jsonb_object_agg(list, (
                SELECT jsonb_agg(step || jsonb_build_object('headers', @schema@.in_context(step -> 'headers')))
                FROM jsonb_array_elements(moves -> list) step))
            FROM unnest('{sends,local_steps}'::text[]) list WHERE moves -> list <> '[]'), '{}');
    END IF;
    LOOP
        INSERT INTO @schema@.saga (id, name, key, version, state, step, progress, input, data, trace)
        VALUES (the_saga, plan_name, the_key, plan_version, 'running', first_step, first_progress, first_data,
            first_data, its_trace)
        ON CONFLICT (name, key) DO NOTHING;
        EXIT WHEN FOUND;
        SELECT json_build_object('exists', json_build_object('id', id, 'input', input)) INTO existing
        FROM @schema@.find_saga(plan_name, the_key);
        IF FOUND THEN
            RETURN existing;
        END IF;
    END LOOP;
    PERFORM @schema@.save_moves(moves, payloads);
    RETURN NULL;
END $$;

-- Calls for a person: a dead letter with the step's last command, and an alert.
CREATE OR REPLACE FUNCTION @schema@.mark_stuck(the_saga uuid, step_name text, attempts integer, error text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    s @schema@.saga;
    c @schema@.saga_call;
BEGIN
    UPDATE @schema@.saga SET state = 'stuck', step = coalesce(step_name, step), updated_at = clock_timestamp()
    WHERE id = the_saga AND state NOT IN ('completed', 'compensated') RETURNING * INTO s;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT * INTO c FROM @schema@.saga_call WHERE saga_id = the_saga AND step = s.step;
    DELETE FROM @schema@.dead_letter WHERE saga_id = the_saga;
    INSERT INTO @schema@.dead_letter (origin, saga_id, attempts, reason, error, message_id, name, exchange, routing_key,
        content_type, headers, properties, payload)
    VALUES ('saga', the_saga, attempts, 'saga_stuck', error, coalesce(c.message_id, the_saga::text),
        coalesce(c.name, s.name), 'outbox.commands', coalesce(c.service, ''), c.content_type,
        jsonb_strip_nulls(jsonb_build_object('outbox-saga-id', the_saga, 'outbox-step', c.step)),
        jsonb_strip_nulls(jsonb_build_object('correlation_id', c.call)), coalesce(c.payload, ''));
    INSERT INTO @schema@.alert (reason, name, saga_id) VALUES ('saga_stuck', s.name, the_saga);
    INSERT INTO @schema@.saga_history (saga_id, step, event, detail)
    VALUES (the_saga, s.step, 'stuck', error);
END $$;

-- The saga has moved: its dead letter closes, and the events that its closures failed on are tried again.
CREATE OR REPLACE FUNCTION @schema@.clear_stuck(the_saga uuid, new_state text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.saga SET state = new_state, updated_at = clock_timestamp() WHERE id = the_saga;
    DELETE FROM @schema@.dead_letter WHERE saga_id = the_saga;
    UPDATE @schema@.inbox SET dead = false, attempts = 0, error = NULL, run_at = now(), due_at = NULL
    WHERE saga_id = the_saga AND dead;
END $$;

-- Deletes a finished saga with its data and history. Its key can then start a new one.
CREATE OR REPLACE FUNCTION @schema@.forget_saga(the_saga uuid) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    DELETE FROM @schema@.saga WHERE id = the_saga AND (state IN ('completed', 'compensated')) IS TRUE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM @schema@.saga_history WHERE saga_id = the_saga;
    DELETE FROM @schema@.saga_call WHERE saga_id = the_saga;
    DELETE FROM @schema@.saga_item WHERE saga_id = the_saga;
    DELETE FROM @schema@.saga_signal WHERE saga_id = the_saga;
    DELETE FROM @schema@.inbox WHERE saga_id = the_saga;
    DELETE FROM @schema@.dead_letter WHERE saga_id = the_saga;
    RETURN true;
END $$;
