-- Messages that need a person. Only a replay or a discard removes one.

CREATE TABLE @schema@.dead_letter (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- When to announce it on outbox.dlx; NULL once that is done.
    announce_at  timestamptz DEFAULT now(),
    -- The row that holds its place: a position in @schema@.parked, or an id in @schema@.inbox.
    place        bigint,
    saga_id      uuid,
    attempts     integer NOT NULL,
    origin       text NOT NULL CHECK (origin IN ('outbox', 'inbox', 'saga')),
    reason       text NOT NULL,
    error        text NOT NULL,
    -- The error without its ids and numbers, to group by.
    gist         text GENERATED ALWAYS AS (
        regexp_replace(left(error, 200), '[0-9a-f]{8}-[0-9a-f-]{27}|[0-9]+', '#', 'g')) STORED,
    sender       text,
    message_id   text NOT NULL,
    name         text NOT NULL,
    exchange     text NOT NULL,
    routing_key  text NOT NULL,
    ordering_key text,
    content_type text,
    headers      jsonb,
    properties   jsonb,
    payload      bytea NOT NULL
);
CREATE INDEX dead_letter_unannounced ON @schema@.dead_letter (announce_at) WHERE announce_at IS NOT NULL;
CREATE INDEX dead_letter_saga ON @schema@.dead_letter (saga_id);

CREATE FUNCTION @schema@.bury_parked(p @schema@.parked, reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @schema@.dead_letter (origin, place, attempts, reason, error, message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload)
    VALUES ('outbox', p.position, p.attempts, reason, p.error, p.message_id, coalesce(p.name, p.routing_key), p.exchange,
        p.routing_key, p.ordering_key, p.content_type, p.headers, p.properties, p.payload);
    INSERT INTO @schema@.alert (reason, name) VALUES (reason, coalesce(p.name, p.routing_key));
    UPDATE @schema@.parked SET state = 'dead', retry_at = NULL, payload = '' WHERE position = p.position;
END $$;

-- An inbox row has run out of attempts.
CREATE FUNCTION @schema@.give_up(m @schema@.inbox, reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF m.call LIKE 'saga:%' AND @schema@.direction_of(m.call) <> 'undo-again' THEN
        -- Its saga decides what follows.
        PERFORM @schema@.send_reply(m, 'failed', 'text/plain', convert_to(m.error, 'UTF8'));
        PERFORM @schema@.remove_from_inbox(m.id);
        RETURN;
    END IF;
    UPDATE @schema@.inbox SET dead = true, run_at = NULL, payload = CASE WHEN saga_id IS NULL THEN '' ELSE payload END
    WHERE id = m.id;
    IF m.saga_id IS NOT NULL THEN
        PERFORM @schema@.park_saga(m.saga_id, NULL, m.attempts, m.error);
    ELSE
        INSERT INTO @schema@.dead_letter (origin, place, attempts, reason, error, sender, message_id, name, exchange,
            routing_key, ordering_key, content_type, headers, properties, payload)
        VALUES ('inbox', m.id, m.attempts, reason, m.error, m.sender, m.message_id, m.name, m.exchange, m.routing_key,
            m.ordering_key, m.content_type, m.headers, m.properties, m.payload);
        INSERT INTO @schema@.alert (reason, name) VALUES (reason, m.name);
    END IF;
END $$;

-- Each name that unclaimed rows have, and when its first may run. It skips through the index.
CREATE FUNCTION @schema@.ready_names() RETURNS TABLE (name text, since timestamptz) LANGUAGE plpgsql STABLE AS $$
BEGIN
    name := '';
    LOOP
        SELECT i.name, run_at INTO name, since FROM @schema@.inbox i
        WHERE i.name >= ready_names.name AND run_at IS NOT NULL AND claim IS NULL AND NOT suspect ORDER BY i.name, run_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
        -- The least name after this one: names sort by their bytes, and none has a zero.
        name := name || chr(1);
    END LOOP;
END $$;

-- What people have done, kept for a year.
CREATE TABLE @schema@.audit (
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The same for all batches of one command.
    command bigint NOT NULL,
    who     text NOT NULL,
    role    text NOT NULL DEFAULT session_user,
    action  text NOT NULL,
    targets text[] NOT NULL,
    why     text
);
CREATE INDEX audit_age ON @schema@.audit (at);

-- Gives up on rows that have waited an hour for a name that no worker has, while workers were alive.
CREATE FUNCTION @schema@.bury_unhandled(max_rows integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    long_ago timestamptz := now() - interval '1 hour';
    waiting text;
    m @schema@.inbox;
    buried integer := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.handler WHERE since <= long_ago AND seen_at > now() - interval '1 minute') THEN
        RETURN 0;
    END IF;
    FOR waiting IN
        SELECT name FROM (
            SELECT name FROM @schema@.ready_names()
            UNION SELECT name FROM @schema@.inbox WHERE (claim IS NOT NULL OR suspect) AND run_at <= long_ago) n
        WHERE name NOT LIKE 'outbox.saga:%'
          AND NOT EXISTS (SELECT FROM @schema@.handler h WHERE h.name = n.name AND seen_at > long_ago)
    LOOP
        UPDATE @schema@.inbox SET claim = NULL, suspect = false
        WHERE (claim IS NOT NULL OR suspect) AND run_at <= long_ago AND name = waiting;
        FOR m IN
            SELECT * FROM @schema@.inbox WHERE name = waiting AND run_at <= long_ago AND claim IS NULL AND NOT suspect
            ORDER BY run_at LIMIT max_rows - buried FOR UPDATE SKIP LOCKED
        LOOP
            m.error := 'no worker has had a handler for this name for an hour: add one, or unsubscribe';
            PERFORM @schema@.give_up(m, 'unhandled');
            buried := buried + 1;
        END LOOP;
        EXIT WHEN buried >= max_rows;
    END LOOP;
    RETURN buried;
END $$;

-- Puts a dead letter back in its old place, or gives that place up. Leaves a stuck saga's alone.
-- Returns what it was, for the audit log, or NULL if it did nothing.
CREATE FUNCTION @schema@.close_dead_letter(letter bigint, replay boolean) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    d @schema@.dead_letter;
BEGIN
    DELETE FROM @schema@.dead_letter WHERE id = letter AND origin <> 'saga' RETURNING * INTO d;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF d.origin = 'outbox' THEN
        UPDATE @schema@.parked
        SET state = CASE WHEN replay THEN 'pending' ELSE 'discarded' END, attempts = 0, error = NULL, retry_at = now(),
            payload = CASE WHEN replay THEN d.payload ELSE '' END
        WHERE position = d.place;
    ELSIF replay THEN
        UPDATE @schema@.inbox SET dead = false, attempts = 0, error = NULL, run_at = now(), payload = d.payload
        WHERE id = d.place;
    ELSE
        PERFORM @schema@.remove_from_inbox(d.place);
    END IF;
    RETURN concat_ws(' ', '#' || d.id, d.name, d.message_id, d.ordering_key);
END $$;
