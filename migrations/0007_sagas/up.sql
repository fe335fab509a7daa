-- Where sagas are kept. Their moves are decided in Rust, by one function: saga/transition.rs.

CREATE TABLE outbox.plan (
    name       text,
    version    integer,
    definition jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, version)
);

CREATE TABLE outbox.saga (
    id         uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    updated_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    version    integer NOT NULL,
    name       text NOT NULL,
    key        text NOT NULL,
    state      text NOT NULL CHECK (state IN ('running', 'compensating', 'stuck', 'completed', 'compensated')),
    step       text,
    progress   jsonb NOT NULL,
    -- JSON as text, since jsonb refuses a zero character.
    input      text NOT NULL,
    data       text NOT NULL,
    -- The W3C trace headers of its start, which all of its messages carry.
    trace      jsonb NOT NULL DEFAULT '{}',
    UNIQUE (name, key)
);
CREATE INDEX saga_by_state ON outbox.saga (state, created_at);

CREATE TABLE outbox.saga_history (
    saga_id uuid,
    line    bigint GENERATED ALWAYS AS IDENTITY,
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    step    text,
    event   text NOT NULL,
    detail  text,
    PRIMARY KEY (saga_id, line)
);

-- What each step last sent or waits for, so that the relay can send it again with no worker.
-- The step '' is the deadline of the whole saga.
CREATE TABLE outbox.saga_call (
    saga_id      uuid,
    deadline     timestamptz,
    first_sent   timestamptz,
    expires_at   timestamptz,
    -- Since when the deadline has been put off; infinity once that has raised an alert.
    held_since   timestamptz,
    -- The last send's place in the outbox, if it goes through the broker.
    position     bigint,
    -- NULL once the last send has been answered `failed`.
    timeout      interval,
    step         text,
    call         text,
    service      text,
    message_id   text,
    name         text,
    content_type text,
    payload      bytea,
    PRIMARY KEY (saga_id, step)
);
CREATE INDEX saga_call_deadline ON outbox.saga_call (deadline) WHERE deadline IS NOT NULL;

-- The inbox name under which workers that have a plan get its sagas' news.
CREATE FUNCTION outbox.plan_inbox(name text, version integer) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'outbox.saga:' || name || ':' || version::text;

-- Leaves news for a worker that has the saga's plan. Returns false if there is no such saga.
CREATE FUNCTION outbox.post_to_saga(the_saga uuid, news jsonb, content_type text DEFAULT NULL, body bytea DEFAULT '')
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outbox.inbox (run_at, saga_id, sender, message_id, name, exchange, routing_key, content_type, headers, payload)
    SELECT clock_timestamp(), s.id, '', s.id, outbox.plan_inbox(s.name, s.version), '', '', content_type, news || s.trace, body
    FROM outbox.saga s WHERE s.id = the_saga;
    RETURN FOUND;
END $$;

CREATE FUNCTION outbox.tell_saga(call text, outcome text, content_type text, body bytea, headers jsonb DEFAULT NULL)
RETURNS boolean LANGUAGE sql
RETURN outbox.post_to_saga(split_part(call, ':', 2)::uuid, jsonb_build_object('news', 'reply', 'call', call,
    'locks', coalesce(headers ->> 'outbox-locks' = 'true', false),
    'outcome', CASE WHEN outcome IN ('ok', 'refused') THEN outcome ELSE 'failed' END), content_type,
    CASE WHEN outcome IN ('ok', 'refused', 'failed') THEN body ELSE convert_to(
        'the reply''s header outbox-outcome is ' || coalesce(quote_literal(left(outcome, 40)), 'missing')
        || ': set it to ok, refused or failed', 'UTF8') END);

-- Sends a step's command and sets its deadline. With no `name`, sends the last command again.
CREATE FUNCTION outbox.send_call(
    the_saga uuid, step_name text, call text, timeout interval, sends_left integer,
    service text, name text, content_type text, payload bytea, headers jsonb DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    me outbox.service := (SELECT s FROM outbox.service s);
    moment timestamptz := clock_timestamp();
    expires timestamptz := moment + least(timeout * sends_left, '100 years');
    id text := gen_random_uuid();
    last outbox.saga_call;
    properties jsonb := jsonb_build_object('correlation_id', call, 'reply_to', me.queue);
    place bigint;
BEGIN
    SELECT * INTO last FROM outbox.saga_call WHERE saga_id = the_saga AND step = step_name;
    IF name IS NULL THEN
        SELECT last.service, last.name, last.content_type, last.payload INTO service, name, content_type, payload;
    ELSIF octet_length(payload) > 1024 THEN
        PERFORM outbox.check_payload(payload);
    END IF;
    service := coalesce(service, me.name);
    headers := headers || coalesce((SELECT trace FROM outbox.saga s WHERE s.id = the_saga), '{}') || jsonb_build_object('outbox-saga-id', the_saga, 'outbox-step', step_name,
        'outbox-first-sent', outbox.rfc3339(coalesce(last.first_sent, moment)), 'outbox-expires', outbox.rfc3339(expires));
    IF service = me.name THEN
        INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
        VALUES (moment, call, me.name, id, name, 'outbox.commands', service, content_type, headers, properties, payload);
    ELSE
        INSERT INTO outbox.message (message_id, name, exchange, routing_key, content_type, headers, properties, payload)
        VALUES (id, name, 'outbox.commands', service, content_type, headers, properties || '{"saga_command": true}', payload)
        RETURNING position INTO place;
    END IF;
    IF last.saga_id IS NOT NULL THEN
        DELETE FROM outbox.saga_call WHERE saga_id = the_saga AND step = step_name;
    END IF;
    INSERT INTO outbox.saga_call VALUES (the_saga, moment + timeout, coalesce(last.first_sent, moment),
        greatest(expires, CASE WHEN last.call = call THEN last.expires_at END), NULL, place, timeout, step_name, call,
        service, id, name, content_type, payload);
END $$;

-- Sets a deadline with no command: a sleep, a wait for a signal, or the whole saga's.
CREATE FUNCTION outbox.wait_call(the_saga uuid, step_name text, new_call text, wait interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    early_signal bytea;
BEGIN
    INSERT INTO outbox.saga_call (saga_id, step, call, deadline) VALUES (the_saga, step_name, new_call, clock_timestamp() + wait)
    ON CONFLICT (saga_id, step) DO UPDATE SET call = new_call, deadline = excluded.deadline, held_since = NULL
    RETURNING payload INTO early_signal;
    IF early_signal IS NOT NULL THEN
        PERFORM outbox.tell_saga(new_call, 'ok', NULL, early_signal);
    END IF;
END $$;

CREATE FUNCTION outbox.hasten_call(the_saga uuid, step_name text, failures integer, base interval)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    soon timestamptz := clock_timestamp() + outbox.backoff(failures, base);
BEGIN
    UPDATE outbox.saga_call SET deadline = least(deadline, soon), timeout = NULL WHERE saga_id = the_saga AND step = step_name;
END $$;

-- Until when a step's command may still start, or NULL if it no longer can.
CREATE FUNCTION outbox.call_expiry(the_saga uuid, step_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN outbox.is_unsent(c) THEN 'after it has been sent'
                        WHEN expires_at > clock_timestamp() THEN outbox.rfc3339(expires_at) END
            FROM outbox.saga_call c WHERE saga_id = the_saga AND step = step_name);
END $$;

-- These commands left late, with their expiry moved by as much, so their full timeout starts now.
CREATE FUNCTION outbox.sent_late(calls text[], seconds float8[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    late record;
BEGIN
    FOR late IN SELECT * FROM unnest(calls, seconds) u (call, seconds) LOOP
        UPDATE outbox.saga_call
        SET deadline = coalesce(clock_timestamp() + timeout, deadline), expires_at = expires_at + make_interval(secs => late.seconds)
        WHERE ctid = (
            SELECT ctid FROM outbox.saga_call c
            WHERE saga_id = split_part(late.call, ':', 2)::uuid AND step = split_part(late.call, ':', 3)
              AND (c.call = late.call AND deadline IS NOT NULL) IS TRUE
            FOR UPDATE SKIP LOCKED);
    END LOOP;
END $$;

CREATE FUNCTION outbox.is_unsent(c outbox.saga_call) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM outbox.message m WHERE due = '-infinity' AND m.position = c.position)
        OR EXISTS (SELECT FROM outbox.parked p WHERE p.position = c.position);
END $$;

-- A deadline does not count while its command is unsent, or news for its saga waits in the inbox.
CREATE FUNCTION outbox.is_held(c outbox.saga_call) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM outbox.inbox WHERE saga_id = c.saga_id) OR outbox.is_unsent(c);
END $$;

-- Puts off the due deadlines that are held, and returns the others. A delay of 5 minutes raises an alert.
CREATE FUNCTION outbox.due_calls(max_rows integer)
RETURNS TABLE (the_saga uuid, step_name text, due timestamptz, through_broker boolean) LANGUAGE plpgsql AS $$
DECLARE
    c outbox.saga_call;
    held boolean;
    since timestamptz;
BEGIN
    FOR c IN SELECT * FROM outbox.saga_call WHERE deadline <= now() ORDER BY deadline LIMIT max_rows FOR UPDATE SKIP LOCKED LOOP
        held := outbox.is_held(c);
        since := coalesce(c.held_since, CASE WHEN held THEN now() WHEN c.deadline < now() - interval '5 minutes' THEN c.deadline END);
        IF since < now() - interval '5 minutes' THEN
            INSERT INTO outbox.alert (reason, name, saga_id)
            SELECT 'saga_delayed', name, id FROM outbox.saga WHERE id = c.saga_id AND state <> 'stuck';
            since := 'infinity';
        END IF;
        UPDATE outbox.saga_call
        SET held_since = since, deadline = CASE
            WHEN NOT held THEN deadline
            WHEN since = 'infinity' THEN now() + interval '1 minute'
            ELSE now() + least(greatest(now() - since, '200 milliseconds'), '10 seconds') END
        WHERE saga_id = c.saga_id AND step = c.step AND (held OR since IS DISTINCT FROM c.held_since);
        IF NOT held THEN
            RETURN QUERY SELECT c.saga_id, c.step, c.deadline, c.position IS NOT NULL;
        END IF;
    END LOOP;
END $$;

-- Locks the saga and clears the deadline, if that is still due and not held.
CREATE FUNCTION outbox.take_deadline(the_saga uuid, step_name text, until timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM outbox.saga WHERE id = the_saga FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE outbox.saga_call c SET deadline = NULL
        WHERE saga_id = the_saga AND step = step_name AND (deadline <= until AND NOT outbox.is_held(c)) IS TRUE;
    END IF;
    RETURN FOUND;
END $$;

-- Calls for a person: a dead letter with the step's last command, and an alert.
CREATE FUNCTION outbox.park_saga(the_saga uuid, step_name text, attempts integer, error text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s outbox.saga;
    c outbox.saga_call;
BEGIN
    UPDATE outbox.saga SET state = 'stuck', updated_at = clock_timestamp()
    WHERE id = the_saga AND state NOT IN ('completed', 'compensated') RETURNING * INTO s;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT * INTO c FROM outbox.saga_call WHERE saga_id = the_saga AND step = coalesce(step_name, s.step);
    DELETE FROM outbox.dead_letter WHERE saga_id = the_saga;
    INSERT INTO outbox.dead_letter (origin, saga_id, attempts, reason, error, message_id, name, exchange, routing_key,
        content_type, headers, properties, payload)
    VALUES ('saga', the_saga, attempts, 'saga_stuck', error, coalesce(c.message_id, the_saga::text), coalesce(c.name, s.name),
        'outbox.commands', coalesce(c.service, ''), c.content_type,
        jsonb_strip_nulls(jsonb_build_object('outbox-saga-id', the_saga, 'outbox-step', c.step)),
        jsonb_strip_nulls(jsonb_build_object('correlation_id', c.call)), coalesce(c.payload, ''));
    INSERT INTO outbox.alert (reason, name, saga_id) VALUES ('saga_stuck', s.name, the_saga);
    INSERT INTO outbox.saga_history (saga_id, step, event, detail) VALUES (the_saga, coalesce(step_name, s.step), 'stuck', error);
END $$;

-- The saga has moved: its dead letter closes, and news that its closures choked on is tried again.
CREATE FUNCTION outbox.unpark_saga(the_saga uuid, new_state text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox.saga SET state = new_state WHERE id = the_saga;
    DELETE FROM outbox.dead_letter WHERE saga_id = the_saga;
    UPDATE outbox.inbox SET dead = false, attempts = 0, error = NULL, run_at = now() WHERE saga_id = the_saga AND dead;
END $$;

CREATE FUNCTION outbox.find_saga(name text, key text) RETURNS SETOF outbox.saga LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM outbox.saga s WHERE s.name = find_saga.name AND s.key = find_saga.key;
END $$;

-- Locks a saga for a move. Each table is read by its key, in a statement of its own.
CREATE FUNCTION outbox.lock_saga(the_saga uuid)
RETURNS TABLE (name text, key text, state text, progress jsonb, data text, plan jsonb) LANGUAGE plpgsql AS $$
DECLARE
    s outbox.saga;
BEGIN
    SELECT * INTO s FROM outbox.saga WHERE id = the_saga FOR UPDATE;
    RETURN QUERY SELECT s.name, s.key, s.state, s.progress, s.data, p.definition
    FROM outbox.plan p WHERE p.name = s.name AND p.version = s.version;
END $$;

-- Writes a move: the new state, the steps that no longer wait, and the lines of history.
CREATE FUNCTION outbox.save_saga(
    the_saga uuid, new_state text, new_step text, new_progress jsonb, new_data text, closed text[],
    steps text[], events text[], details text[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox.saga SET state = new_state, step = new_step, progress = new_progress,
        data = coalesce(new_data, data), updated_at = clock_timestamp()
    WHERE id = the_saga;
    IF new_state IN ('completed', 'compensated') THEN
        DELETE FROM outbox.saga_call WHERE saga_id = the_saga;
        IF outbox.holds_locks(the_saga) THEN
            PERFORM outbox.release(the_saga);
        END IF;
    ELSIF cardinality(closed) > 0 THEN
        UPDATE outbox.saga_call SET deadline = NULL WHERE saga_id = the_saga AND (step = ANY (closed)) IS TRUE;
    END IF;
    INSERT INTO outbox.saga_history (saga_id, step, event, detail) SELECT the_saga, * FROM unnest(steps, events, details);
END $$;

-- Deletes a finished saga with its data and history. Its key can then start a new one.
CREATE FUNCTION outbox.forget_saga(the_saga uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM outbox.saga WHERE id = the_saga AND (state IN ('completed', 'compensated')) IS TRUE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM outbox.saga_history WHERE saga_id = the_saga;
    DELETE FROM outbox.inbox WHERE saga_id = the_saga;
    DELETE FROM outbox.dead_letter WHERE saga_id = the_saga;
    RETURN true;
END $$;
