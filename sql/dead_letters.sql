-- Messages that need a person. Only a replay or a discard removes one.
--
-- A dead letter leaves its row in `parked` or `inbox`, without the payload, to hold its place in its key's line.

CREATE OR REPLACE FUNCTION @schema@.move_to_dead_letters(p @schema@.parked, reason text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    INSERT INTO @schema@.dead_letter (origin, place, attempts, reason, error, message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload)
    VALUES ('outbox', p.position, p.attempts, reason, p.error, p.message_id, coalesce(p.name, p.routing_key),
        p.exchange, p.routing_key, p.ordering_key, p.content_type, p.headers, p.properties, p.payload);
    INSERT INTO @schema@.alert (reason, name) VALUES (reason, coalesce(p.name, p.routing_key));
    UPDATE @schema@.parked SET state = 'dead', retry_at = NULL, payload = '' WHERE position = p.position;
END $$;

-- An inbox row has run out of attempts.
CREATE OR REPLACE FUNCTION @schema@.give_up(m @schema@.inbox, reason text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    IF @schema@.saga_awaits(m.call) AND m.saga_id IS NULL THEN
        -- Its saga decides what follows.
        PERFORM @schema@.send_reply(m, 'failed', 'text/plain', convert_to(m.error, 'UTF8'));
        PERFORM @schema@.remove_from_inbox(m.id);
        RETURN;
    END IF;
    UPDATE @schema@.inbox SET dead = true, run_at = NULL, payload = CASE WHEN saga_id IS NULL THEN '' ELSE payload END
    WHERE id = m.id;
    IF m.saga_id IS NOT NULL THEN
        PERFORM @schema@.mark_stuck(m.saga_id, coalesce((m.event_call).step, (m.call).step), m.attempts, m.error);
    ELSE
        INSERT INTO @schema@.dead_letter (origin, place, attempts, reason, error, sender, message_id, name, message_name,
            exchange, routing_key, ordering_key, content_type, headers, properties, payload)
        VALUES ('inbox', m.id, m.attempts, reason, m.error, m.sender, m.message_id, m.name, m.message_name,
            m.exchange, m.routing_key, m.ordering_key, m.content_type, m.headers, m.properties, m.payload);
        INSERT INTO @schema@.alert (reason, name) VALUES (reason, m.name);
    END IF;
END $$;

-- Each name that unclaimed rows have, and when its first may run. It skips through the index.
--
-- It stops after 5,000 names. No service has that many handlers, so some of those raise an alert anyway.
CREATE OR REPLACE FUNCTION @schema@.ready_names()
RETURNS TABLE (name text, since timestamptz) LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    name := '';
    FOR count IN 1 .. 5000 LOOP
        SELECT i.name, run_at INTO name, since FROM @schema@.inbox i
        WHERE i.name >= ready_names.name AND run_at IS NOT NULL AND claim IS NULL AND NOT suspect
        ORDER BY i.name, run_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
        -- The least name after this one: names sort by their bytes, and none has a zero.
        name := name || chr(1);
    END LOOP;
END $$;

-- Gives up on rows that have waited an hour for a name that no worker has, while workers were alive.
CREATE OR REPLACE FUNCTION @schema@.give_up_unhandled(max_rows integer)
RETURNS integer LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    long_ago timestamptz := now() - interval '1 hour';
    waiting text;
    m @schema@.inbox;
    given_up integer := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.handler WHERE since <= long_ago AND seen_at > now() - interval '1 minute') THEN
        RETURN 0;
    END IF;
    FOR waiting IN
        SELECT name FROM (
            SELECT name FROM @schema@.ready_names()
            UNION SELECT name FROM @schema@.inbox WHERE (claim IS NOT NULL OR suspect) AND run_at <= long_ago) n
        WHERE name NOT LIKE 'outbox.saga:%'
          -- A worker that an upgrade has fenced out still has its handler.
          AND NOT EXISTS (
              SELECT FROM @schema@.handler h
              WHERE h.name IN (n.name, @schema@.successor_of(n.name)) AND (seen_at > long_ago OR is_outdated))
          AND NOT @schema@.is_paused(name) AND NOT @schema@.is_paused(@schema@.successor_of(name))
    LOOP
        UPDATE @schema@.inbox SET claim = NULL, suspect = false
        WHERE (claim IS NOT NULL OR suspect) AND run_at <= long_ago AND name = waiting;
        FOR m IN
            SELECT * FROM @schema@.inbox WHERE name = waiting AND run_at <= long_ago AND claim IS NULL AND NOT suspect
            ORDER BY run_at LIMIT max_rows - given_up FOR UPDATE SKIP LOCKED
        LOOP
            m.error := 'no worker has had a handler for this name for an hour: add one, or unsubscribe';
            PERFORM @schema@.give_up(m, 'unhandled');
            given_up := given_up + 1;
        END LOOP;
        EXIT WHEN given_up >= max_rows;
    END LOOP;
    RETURN given_up;
END $$;

-- Puts a dead letter back in its old place with no age, or gives that place up. Leaves a stuck saga's alone.
-- Returns what it was, for the audit log, or NULL if it did nothing.
CREATE OR REPLACE FUNCTION @schema@.close_dead_letter(letter bigint, replay boolean)
RETURNS text LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    d @schema@.dead_letter;
BEGIN
    DELETE FROM @schema@.dead_letter WHERE id = letter AND origin <> 'saga' RETURNING * INTO d;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF d.origin = 'outbox' THEN
        UPDATE @schema@.parked
        SET state = CASE WHEN replay THEN 'pending' ELSE 'discarded' END, attempts = 0, error = NULL, retry_at = now(),
            due = now(), payload = CASE WHEN replay THEN d.payload ELSE '' END
        WHERE position = d.place;
    ELSIF replay THEN
        UPDATE @schema@.inbox SET dead = false, attempts = 0, error = NULL, run_at = now(), due_at = NULL,
            is_in_doubt = false, payload = d.payload
        WHERE id = d.place;
    ELSE
        PERFORM @schema@.remove_from_inbox(d.place);
    END IF;
    RETURN concat_ws(' ', '#' || d.id, d.name, d.message_id, d.ordering_key);
END $$;
