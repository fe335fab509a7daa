-- Where sagas are kept. Their moves are decided in Rust, by one function: saga/transition.rs.

CREATE TABLE @schema@.plan (
    name       text,
    version    integer,
    -- The part of the definition that may not change within a version.
    shape      text NOT NULL,
    definition jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, version)
);

CREATE TABLE @schema@.saga (
    id         uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    updated_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at   timestamptz,
    version    integer NOT NULL,
    name       text NOT NULL,
    key        text NOT NULL,
    -- running, compensating, stuck, completed or compensated.
    state      text NOT NULL,
    step       text,
    progress   jsonb NOT NULL,
    -- JSON as text, since jsonb refuses a zero character.
    input      text NOT NULL,
    data       text NOT NULL,
    -- The W3C trace headers of its start, which all of its messages carry.
    trace      jsonb NOT NULL DEFAULT '{}',
    UNIQUE (name, key)
-- A move from step to step changes no indexed column, so with room in its page it touches no index.
) WITH (fillfactor = 80);
CREATE INDEX saga_by_state ON @schema@.saga (state, created_at);

CREATE TABLE @schema@.saga_history (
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
CREATE TABLE @schema@.saga_call (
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
CREATE INDEX saga_call_deadline ON @schema@.saga_call (deadline) WHERE deadline IS NOT NULL;

-- The inbox name under which workers that have a plan get its sagas' news.
CREATE FUNCTION @schema@.plan_inbox(name text, version integer) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'outbox.saga:' || name || ':' || version::text;

-- Leaves news for a worker that has the saga's plan. Returns false if there is no such saga.
CREATE FUNCTION @schema@.post_to_saga(the_saga uuid, news jsonb, content_type text DEFAULT NULL, body bytea DEFAULT '')
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @schema@.inbox (run_at, saga_id, sender, message_id, name, exchange, routing_key, content_type, headers, payload)
    SELECT clock_timestamp(), s.id, '', s.id, @schema@.plan_inbox(s.name, s.version), '', '', content_type, news || s.trace, body
    FROM @schema@.saga s WHERE s.id = the_saga;
    RETURN FOUND;
END $$;

CREATE FUNCTION @schema@.news_of_reply(call text, outcome text, headers jsonb) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('news', 'reply', 'call', call, 'locks', coalesce(headers ->> 'outbox-locks' = 'true', false),
    'outcome', CASE WHEN outcome IN ('ok', 'refused') THEN outcome ELSE 'failed' END);

CREATE FUNCTION @schema@.body_of_reply(outcome text, body bytea) RETURNS bytea LANGUAGE sql STABLE
RETURN CASE WHEN outcome IN ('ok', 'refused', 'failed') THEN body ELSE convert_to(
    'the reply''s header outbox-outcome is ' || coalesce(quote_literal(left(outcome, 40)), 'missing')
    || ': set it to ok, refused or failed', 'UTF8') END;

CREATE FUNCTION @schema@.tell_saga(call text, outcome text, content_type text, body bytea, headers jsonb DEFAULT NULL)
RETURNS boolean LANGUAGE sql
RETURN @schema@.post_to_saga(split_part(call, ':', 2)::uuid, @schema@.news_of_reply(call, outcome, headers), content_type,
    @schema@.body_of_reply(outcome, body));

-- Sends steps' commands and sets their deadlines. One with no `name` is the step's last command again.
CREATE FUNCTION @schema@.send_calls(sends jsonb, payloads bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    me text;
    my_queue text;
BEGIN
    SELECT s.name, s.queue INTO me, my_queue FROM @schema@.service s;
    IF pg_column_size(payloads) > 1024 THEN
        PERFORM @schema@.check_payload(p) FROM unnest(payloads) p WHERE octet_length(p) > 1024;
    END IF;
    WITH command AS MATERIALIZED (
        SELECT *, gen_random_uuid()::text AS message_id,
            CASE WHEN service <> me THEN nextval('@schema@.message_position_seq') END AS place,
            headers || jsonb_build_object('outbox-first-sent', @schema@.rfc3339(first_sent), 'outbox-expires', @schema@.rfc3339(expires))
                AS all_headers
        FROM (
            SELECT s.saga, s.step, s.call, s.headers, make_interval(secs => s.seconds) AS timeout,
                moment + make_interval(secs => least(s.seconds * s.sends_left, 3e9)) AS expires,
                coalesce(last.first_sent, moment) AS first_sent,
                coalesce(CASE WHEN s.name IS NULL THEN last.service ELSE s.service END, me) AS service,
                coalesce(s.name, last.name) AS name, coalesce(s.content_type, last.content_type) AS content_type,
                CASE WHEN s.name IS NULL THEN last.payload ELSE s.payload END AS payload
            FROM ROWS FROM (
                jsonb_to_recordset(sends) AS (saga uuid, step text, call text, seconds float8, sends_left integer,
                    service text, name text, content_type text, headers jsonb),
                unnest(payloads)
            ) s (saga, step, call, seconds, sends_left, service, name, content_type, headers, payload)
            LEFT JOIN LATERAL (SELECT * FROM @schema@.saga_call c WHERE c.saga_id = s.saga AND c.step = s.step OFFSET 0) last ON true
            OFFSET 0) resolved
    ), here AS (
        INSERT INTO @schema@.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
        SELECT moment, call, me, message_id, name, 'outbox.commands', me, content_type, all_headers,
            jsonb_build_object('correlation_id', call, 'reply_to', my_queue), payload
        FROM command WHERE place IS NULL
    ), elsewhere AS (
        INSERT INTO @schema@.message (position, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
        OVERRIDING SYSTEM VALUE
        SELECT place, message_id, name, 'outbox.commands', service, content_type, all_headers,
            jsonb_build_object('correlation_id', call, 'reply_to', my_queue, 'saga_command', true), payload
        FROM command WHERE place IS NOT NULL
    )
    INSERT INTO @schema@.saga_call AS c
    SELECT saga, moment + timeout, first_sent, expires, NULL, place, timeout, step, call, service, message_id, name, content_type, payload
    FROM command
    ON CONFLICT (saga_id, step) DO UPDATE
    SET (deadline, first_sent, expires_at, held_since, position, timeout, call, service, message_id, name, content_type, payload)
        = (excluded.deadline, excluded.first_sent, greatest(excluded.expires_at, CASE WHEN c.call = excluded.call THEN c.expires_at END),
           NULL, excluded.position, excluded.timeout, excluded.call, excluded.service, excluded.message_id, excluded.name,
           excluded.content_type, excluded.payload);
END $$;

-- Sets a deadline with no command: a sleep, a wait for a signal, or the whole saga's.
CREATE FUNCTION @schema@.wait_call(the_saga uuid, step_name text, new_call text, wait interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    early_signal bytea;
BEGIN
    INSERT INTO @schema@.saga_call (saga_id, step, call, deadline) VALUES (the_saga, step_name, new_call, clock_timestamp() + wait)
    ON CONFLICT (saga_id, step) DO UPDATE SET call = new_call, deadline = excluded.deadline, held_since = NULL
    RETURNING payload INTO early_signal;
    IF early_signal IS NOT NULL THEN
        PERFORM @schema@.tell_saga(new_call, 'ok', NULL, early_signal);
    END IF;
END $$;

CREATE FUNCTION @schema@.hasten_call(the_saga uuid, step_name text, failures integer, base interval)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    soon timestamptz := clock_timestamp() + @schema@.backoff(failures, base);
BEGIN
    UPDATE @schema@.saga_call SET deadline = least(deadline, soon), timeout = NULL WHERE saga_id = the_saga AND step = step_name;
END $$;

-- Until when a step's command may still start, or NULL if it no longer can.
CREATE FUNCTION @schema@.call_expiry(the_saga uuid, step_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN @schema@.is_unsent(c) THEN 'after it has been sent'
                        WHEN expires_at > clock_timestamp() THEN @schema@.rfc3339(expires_at) END
            FROM @schema@.saga_call c WHERE saga_id = the_saga AND step = step_name);
END $$;

-- These commands left late, with their expiry moved by as much, so their full timeout starts now.
CREATE FUNCTION @schema@.sent_late(calls text[], seconds float8[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    late record;
BEGIN
    FOR late IN SELECT * FROM unnest(calls, seconds) u (call, seconds) LOOP
        UPDATE @schema@.saga_call
        SET deadline = coalesce(clock_timestamp() + timeout, deadline), expires_at = expires_at + make_interval(secs => late.seconds)
        WHERE ctid = (
            SELECT ctid FROM @schema@.saga_call c
            WHERE saga_id = split_part(late.call, ':', 2)::uuid AND step = split_part(late.call, ':', 3)
              AND (c.call = late.call AND deadline IS NOT NULL) IS TRUE
            FOR UPDATE SKIP LOCKED);
    END LOOP;
END $$;

CREATE FUNCTION @schema@.is_unsent(c @schema@.saga_call) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.message m WHERE due = '-infinity' AND m.position = c.position)
        OR EXISTS (SELECT FROM @schema@.parked p WHERE p.position = c.position);
END $$;

-- A deadline does not count while its command is unsent, or news for its saga waits in the inbox.
CREATE FUNCTION @schema@.is_held(c @schema@.saga_call) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.inbox WHERE saga_id = c.saga_id) OR @schema@.is_unsent(c);
END $$;

-- Puts off the due deadlines that are held, and returns the others. A delay of 5 minutes raises an alert.
CREATE FUNCTION @schema@.due_calls(max_rows integer)
RETURNS TABLE (the_saga uuid, step_name text, due timestamptz, through_broker boolean) LANGUAGE plpgsql AS $$
DECLARE
    c @schema@.saga_call;
    held boolean;
    since timestamptz;
BEGIN
    FOR c IN SELECT * FROM @schema@.saga_call WHERE deadline <= now() ORDER BY deadline LIMIT max_rows FOR UPDATE SKIP LOCKED LOOP
        held := @schema@.is_held(c);
        since := coalesce(c.held_since, CASE WHEN held THEN now() WHEN c.deadline < now() - interval '5 minutes' THEN c.deadline END);
        IF since < now() - interval '5 minutes' THEN
            INSERT INTO @schema@.alert (reason, name, saga_id)
            SELECT 'saga_delayed', name, id FROM @schema@.saga WHERE id = c.saga_id AND state <> 'stuck';
            since := 'infinity';
        END IF;
        UPDATE @schema@.saga_call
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
CREATE FUNCTION @schema@.take_deadline(the_saga uuid, step_name text, until timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema@.saga WHERE id = the_saga FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE @schema@.saga_call c SET deadline = NULL
        WHERE saga_id = the_saga AND step = step_name AND (deadline <= until AND NOT @schema@.is_held(c)) IS TRUE;
    END IF;
    RETURN FOUND;
END $$;

-- Calls for a person: a dead letter with the step's last command, and an alert.
CREATE FUNCTION @schema@.park_saga(the_saga uuid, step_name text, attempts integer, error text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s @schema@.saga;
    c @schema@.saga_call;
BEGIN
    UPDATE @schema@.saga SET state = 'stuck', updated_at = clock_timestamp()
    WHERE id = the_saga AND state NOT IN ('completed', 'compensated') RETURNING * INTO s;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT * INTO c FROM @schema@.saga_call WHERE saga_id = the_saga AND step = coalesce(step_name, s.step);
    DELETE FROM @schema@.dead_letter WHERE saga_id = the_saga;
    INSERT INTO @schema@.dead_letter (origin, saga_id, attempts, reason, error, message_id, name, exchange, routing_key,
        content_type, headers, properties, payload)
    VALUES ('saga', the_saga, attempts, 'saga_stuck', error, coalesce(c.message_id, the_saga::text), coalesce(c.name, s.name),
        'outbox.commands', coalesce(c.service, ''), c.content_type,
        jsonb_strip_nulls(jsonb_build_object('outbox-saga-id', the_saga, 'outbox-step', c.step)),
        jsonb_strip_nulls(jsonb_build_object('correlation_id', c.call)), coalesce(c.payload, ''));
    INSERT INTO @schema@.alert (reason, name, saga_id) VALUES ('saga_stuck', s.name, the_saga);
    INSERT INTO @schema@.saga_history (saga_id, step, event, detail) VALUES (the_saga, coalesce(step_name, s.step), 'stuck', error);
END $$;

-- The saga has moved: its dead letter closes, and news that its closures choked on is tried again.
CREATE FUNCTION @schema@.unpark_saga(the_saga uuid, new_state text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @schema@.saga SET state = new_state WHERE id = the_saga;
    DELETE FROM @schema@.dead_letter WHERE saga_id = the_saga;
    UPDATE @schema@.inbox SET dead = false, attempts = 0, error = NULL, run_at = now() WHERE saga_id = the_saga AND dead;
END $$;

CREATE FUNCTION @schema@.find_saga(name text, key text) RETURNS SETOF @schema@.saga LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM @schema@.saga s WHERE s.name = find_saga.name AND s.key = find_saga.key;
END $$;

-- Locks sagas of one plan for a move, and gives the plan with the first. Unless it `waits`, it
-- leaves out those that are busy, and those whose data is too large for a batch.
CREATE FUNCTION @schema@.lock_sagas(ids uuid[], waits boolean)
RETURNS TABLE (id uuid, state text, progress jsonb, data text, trace jsonb, plan jsonb) LANGUAGE plpgsql AS $$
BEGIN
    IF waits THEN
        PERFORM FROM @schema@.saga s WHERE s.id = ANY (ids) FOR UPDATE;
    END IF;
    RETURN QUERY
    SELECT s.id, s.state, s.progress, s.data, s.trace, CASE WHEN row_number() OVER () = 1
        THEN (SELECT definition FROM @schema@.plan p WHERE p.name = s.name AND p.version = s.version) END
    FROM (SELECT * FROM @schema@.saga locked WHERE locked.id = ANY (ids) AND (waits OR octet_length(locked.data) <= 32768)
          FOR UPDATE SKIP LOCKED) s;
END $$;

-- Writes the moves of any number of locked sagas: see saga/moves.rs. Joining through `= ANY`
-- leaves the planner no way but to look each row up by its key.
CREATE FUNCTION @schema@.save_moves(moves jsonb, payloads bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended uuid[];
BEGIN
    IF moves ? 'sagas' THEN
        UPDATE @schema@.saga s
        SET state = m.state, step = m.step, progress = m.progress, data = coalesce(m.data, s.data), updated_at = clock_timestamp(),
            ended_at = coalesce(ended_at, CASE WHEN m.state IN ('completed', 'compensated') THEN now() END)
        FROM jsonb_to_recordset(moves -> 'sagas') m (id uuid, state text, step text, progress jsonb, data text)
        WHERE s.id = ANY (ARRAY[m.id]);
    END IF;
    IF moves ? 'lines' THEN
        INSERT INTO @schema@.saga_history (saga_id, step, event, detail)
        SELECT * FROM jsonb_to_recordset(moves -> 'lines') m (saga uuid, step text, event text, detail text);
    END IF;
    IF moves ? 'closed' THEN
        UPDATE @schema@.saga_call c SET deadline = NULL FROM jsonb_to_recordset(moves -> 'closed') m (saga uuid, step text)
        WHERE c.saga_id = ANY (ARRAY[m.saga]) AND (c.step = m.step) IS TRUE;
    END IF;
    IF moves ? 'sends' THEN
        PERFORM @schema@.send_calls(moves -> 'sends', payloads);
    END IF;
    IF moves ?| '{waits,for_worker}' THEN
        PERFORM @schema@.wait_call(saga, step, call, make_interval(secs => seconds))
        FROM jsonb_to_recordset(moves -> 'waits') m (saga uuid, step text, call text, seconds float8);
        PERFORM @schema@.post_to_saga(saga::uuid, '{"news": "advance"}') FROM jsonb_array_elements_text(moves -> 'for_worker') saga;
    END IF;
    IF moves ? 'ended' THEN
        ended := ARRAY(SELECT jsonb_array_elements_text(moves -> 'ended'));
        DELETE FROM @schema@.saga_call WHERE saga_id = ANY (ended);
        PERFORM @schema@.release(saga_id) FROM (SELECT DISTINCT saga_id FROM @schema@.lock WHERE saga_id = ANY (ended)) holders;
    END IF;
END $$;

-- Inserts a saga with its first move. Returns NULL, or as JSON why it did not.
CREATE FUNCTION @schema@.start_saga(
    the_saga uuid, plan_name text, plan_version integer, plan_shape text, plan text, the_key text,
    first_step text, first_progress jsonb, first_data text, its_trace jsonb, moves jsonb, payloads bytea[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    stored text;
    existing text;
BEGIN
    LOOP
        SELECT shape INTO stored FROM @schema@.plan WHERE name = plan_name AND version = plan_version;
        EXIT WHEN FOUND;
        INSERT INTO @schema@.plan VALUES (plan_name, plan_version, plan_shape, plan::jsonb) ON CONFLICT DO NOTHING;
    END LOOP;
    IF stored <> plan_shape THEN
        RETURN '"other_shape"';
    END IF;
    LOOP
        INSERT INTO @schema@.saga (id, name, key, version, state, step, progress, input, data, trace)
        VALUES (the_saga, plan_name, the_key, plan_version, 'running', first_step, first_progress, first_data, first_data, its_trace)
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

-- Gives a saga the signal that one of its steps waits for, or will. Only the first counts.
-- Returns `ok`, `no such saga`, `no such step` or `turned back`.
CREATE FUNCTION @schema@.signal(saga text, key text, name text, payload bytea) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    s @schema@.saga;
    step text;
BEGIN
    SELECT * INTO s FROM @schema@.saga found WHERE found.name = signal.saga AND found.key = signal.key FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 'no such saga';
    END IF;
    SELECT jsonb_path_query_first(definition, '$.steps[*] ? (@.action.signal == $name).name', jsonb_build_object('name', signal.name)) #>> '{}'
    INTO step FROM @schema@.plan p WHERE p.name = s.name AND p.version = s.version;
    IF step IS NULL THEN
        RETURN 'no such step';
    ELSIF s.progress ? 'undoing' THEN
        RETURN 'turned back';
    END IF;
    PERFORM @schema@.check_payload(payload), @schema@.tell_saga(format('saga:%s:%s:do:0', s.id, step), 'ok', NULL, payload);
    RETURN 'ok';
END $$;

-- Marks handled news as done, or fails the transaction if any of the claims no longer stands.
CREATE FUNCTION @schema@.complete_news(ids bigint[], claims uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    removed integer;
BEGIN
    DELETE FROM @schema@.inbox WHERE id = ANY (ids) AND (claim = claims[array_position(ids, id)]) IS TRUE;
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed < cardinality(ids) THEN
        PERFORM @schema@.claim_lost();
    END IF;
END $$;

-- Deletes a finished saga with its data and history. Its key can then start a new one.
CREATE FUNCTION @schema@.forget_saga(the_saga uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM @schema@.saga WHERE id = the_saga AND (state IN ('completed', 'compensated')) IS TRUE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM @schema@.saga_history WHERE saga_id = the_saga;
    DELETE FROM @schema@.inbox WHERE saga_id = the_saga;
    DELETE FROM @schema@.dead_letter WHERE saga_id = the_saga;
    RETURN true;
END $$;
