-- What a parent saga and its children tell each other. See outbox-core/src/saga/children.rs.

-- For a child that has just started. Its steps may lock things for its root saga, and that may not know that it has
-- a child. While this row stands, replies to the root ask for its release.
CREATE OR REPLACE FUNCTION @schema@.expect_release(root uuid, child uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @schema@.held_release (root_id, saga_id, service, check_until)
    SELECT root, child, name, '-infinity' FROM @schema@.service ON CONFLICT DO NOTHING;
END $$;

-- Answers the call that started a child, or that call's undo.
CREATE OR REPLACE FUNCTION @schema@.answer_parent(token text, is_undo boolean, outcome text, body bytea)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    call @schema@.call_id := @schema@.parse_call(token);
BEGIN
    call.direction := CASE WHEN is_undo THEN 'undo' ELSE 'do' END;
    -- Retention deletes the record of a step that has been undone, even if it has had no answer.
    PERFORM @schema@.reply(@schema@.format_call(call), outcome, body,
        CASE outcome WHEN 'ok' THEN 'application/json' ELSE 'text/plain' END)
    FROM @schema@.barrier b WHERE b.step = @schema@.barrier_key(call) AND b.direction = call.direction
      AND (b.saved_command).sender IS NOT NULL;
END $$;

-- Tells each child that these steps have started how its parent has ended.
CREATE OR REPLACE FUNCTION @schema@.send_verdicts(verdicts jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    callers_context jsonb := @schema@.context();
BEGIN
    -- Another message's handler may be moving the saga. A verdict has the saga's context, and not that one's.
    PERFORM @schema@.replace_context(NULL);
    PERFORM @schema@.enqueue(c.service,
        jsonb_build_object('is_completed', m.is_completed,
            'call', @schema@.format_call(('saga', m.saga, c.step, 'do', 0)::@schema@.call_id)),
        'outbox.commands', properties => jsonb_build_object('type', m.name),
        headers => @schema@.with_context(NULL, (SELECT @schema@.context_of(trace) FROM @schema@.read_saga(m.saga))))
    FROM jsonb_to_recordset(verdicts) m (saga uuid, step text, name text, is_completed boolean), LATERAL (
        SELECT step, service FROM @schema@.saga_call
        WHERE saga_id = m.saga AND @schema@.planned_name(step) = m.step OFFSET 0) c;
    PERFORM @schema@.replace_context(callers_context);
END $$;
