-- Events that wait in the inbox for a worker with the saga's plan.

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
