-- What each step last sent or waits for, and its deadline.
--
-- The table `saga_call` has a row for each step that has begun. It lets the relay send a command again
-- with no worker. The step '' is the deadline of the whole saga.

-- Sends steps' commands and sets their deadlines. One with no `name` is the step's last command again.
--
-- A step's first send fixes its service. Resends and the undo go there too, whatever the code says by
-- then, because only that service's barrier knows what the step did.
CREATE OR REPLACE FUNCTION @schema@.send_calls(sends jsonb, payloads bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    me text;
    my_queue text;
BEGIN
    SELECT s.name, s.queue INTO me, my_queue FROM @schema@.service s;
    IF NOT FOUND THEN
        RAISE 'outbox: the schema has lost its own rows, as after a TRUNCATE: call migrate' USING ERRCODE = 'OB004';
    END IF;
    IF pg_column_size(payloads) > 1024 THEN
        PERFORM @schema@.check_payload(p) FROM unnest(payloads) p WHERE octet_length(p) > 1024;
    END IF;
    WITH resolved AS MATERIALIZED (
        SELECT s.saga, s.step, s.call, s.headers, make_interval(secs => s.seconds) AS timeout,
            moment + make_interval(secs => least(s.seconds * s.sends_left, 3e9)) AS expires,
            coalesce(last.first_sent, moment) AS first_sent,
            coalesce(last.service, s.service, me) AS service,
            coalesce(s.name, last.name) AS name,
            coalesce(s.content_type, last.content_type) AS content_type,
            CASE WHEN s.name IS NULL THEN last.payload ELSE s.payload END AS payload
        FROM ROWS FROM (
            jsonb_to_recordset(sends) AS (saga uuid, step text, call text, seconds float8, sends_left integer,
                service text, name text, content_type text, headers jsonb),
            unnest(payloads)
        ) s (saga, step, call, seconds, sends_left, service, name, content_type, headers, payload)
        LEFT JOIN LATERAL (
            SELECT * FROM @schema@.saga_call c WHERE c.saga_id = s.saga AND c.step = s.step OFFSET 0) last ON true
    ), command AS MATERIALIZED (
        SELECT *, gen_random_uuid()::text AS message_id,
            CASE WHEN service <> me THEN nextval('@schema@.message_position_seq') END AS place,
            headers || jsonb_build_object('outbox-first-sent', @schema@.rfc3339(first_sent),
                'outbox-expires', @schema@.rfc3339(expires),
                'outbox-accepts-waiting', (extract(epoch FROM timeout) * 1000)::bigint) AS all_headers
        FROM resolved
    ), to_own_inbox AS (
        INSERT INTO @schema@.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type,
            headers, properties, payload)
        SELECT moment, @schema@.split_call(call), me, message_id, name, 'outbox.commands', me, content_type,
            all_headers, jsonb_build_object('correlation_id', call, 'reply_to', my_queue), payload
        FROM command WHERE place IS NULL
    ), to_outbox AS (
        INSERT INTO @schema@.message (position, message_id, name, exchange, routing_key, content_type, headers,
            properties, payload)
        OVERRIDING SYSTEM VALUE
        SELECT place, message_id, name, 'outbox.commands', service, content_type, all_headers,
            jsonb_build_object('correlation_id', call, 'reply_to', my_queue, 'saga_command', true), payload
        FROM command WHERE place IS NOT NULL
    )
    INSERT INTO @schema@.saga_call AS c (saga_id, step, deadline, first_sent, expires_at, position, timeout, call,
        service, message_id, name, content_type, payload)
    SELECT saga, step, moment + timeout, first_sent, expires, place, timeout, call, service,
        message_id, name, content_type, payload
    FROM command
    ON CONFLICT (saga_id, step) DO UPDATE
    SET deadline = excluded.deadline, first_sent = excluded.first_sent, held_since = NULL,
        -- An earlier send of the same call may start until its own expiry.
        expires_at = greatest(excluded.expires_at, CASE WHEN c.call = excluded.call THEN c.expires_at END),
        position = excluded.position, timeout = excluded.timeout, call = excluded.call, service = excluded.service,
        message_id = excluded.message_id, name = excluded.name, content_type = excluded.content_type,
        payload = excluded.payload;
END $$;

-- Sets a deadline with no command: a sleep, a wait for a signal, or the whole saga's.
CREATE OR REPLACE FUNCTION @schema@.wait_call(
    the_saga uuid, step_name text, new_call text, wait interval, signals jsonb, items integer[]
) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    c @schema@.saga_call;
BEGIN
    INSERT INTO @schema@.saga_call (saga_id, step, call, deadline)
    VALUES (the_saga, step_name, new_call, clock_timestamp() + wait)
    ON CONFLICT (saga_id, step) DO UPDATE SET call = new_call, deadline = excluded.deadline, held_since = NULL
    RETURNING * INTO c;
    IF signals IS NOT NULL THEN
        PERFORM @schema@.take_early_signal(c, signals, coalesce(items, '{}'));
    END IF;
END $$;

-- Brings a step's deadline forward, to the backoff after this many failures. A local step may have none yet.
CREATE OR REPLACE FUNCTION @schema@.hasten_call(the_saga uuid, step_name text, failures integer, base interval)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    INSERT INTO @schema@.saga_call AS c (saga_id, step, deadline)
    VALUES (the_saga, step_name, clock_timestamp() + @schema@.backoff(failures, base))
    ON CONFLICT (saga_id, step) DO UPDATE SET deadline = least(c.deadline, excluded.deadline), timeout = NULL;
END $$;

-- Until when a step's command may still start, or NULL if it no longer can.
CREATE OR REPLACE FUNCTION @schema@.call_expiry(the_saga uuid, step_name text)
RETURNS text LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN (SELECT CASE WHEN @schema@.is_unsent(c) THEN 'after it has been sent'
                        WHEN expires_at > clock_timestamp() THEN @schema@.rfc3339(expires_at) END
            FROM @schema@.saga_call c WHERE saga_id = the_saga AND step = step_name);
END $$;

-- These commands left late, with their expiry moved by as much, so their full timeout starts now.
CREATE OR REPLACE FUNCTION @schema@.sent_late(calls text[], seconds float8[])
RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    late record;
BEGIN
    FOR late IN SELECT u.*, @schema@.parse_call(u.call) AS parsed FROM unnest(calls, seconds) u (call, seconds) LOOP
        UPDATE @schema@.saga_call
        SET deadline = coalesce(clock_timestamp() + timeout, deadline),
            expires_at = expires_at + make_interval(secs => late.seconds)
        WHERE ctid = (
            SELECT ctid FROM @schema@.saga_call c
            WHERE saga_id = (late.parsed).id AND step = (late.parsed).step
                AND (c.call = late.call AND deadline IS NOT NULL) IS TRUE
            FOR UPDATE SKIP LOCKED);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION @schema@.is_unsent(c @schema@.saga_call)
RETURNS boolean LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.message m WHERE due = '-infinity' AND m.position = c.position)
        OR EXISTS (SELECT FROM @schema@.parked p WHERE p.position = c.position);
END $$;

-- A deadline does not count while its command is unsent, or an event for its saga waits in the inbox.
--
-- A saga with many items always has some event waiting. So once a deadline has been held, newer events hold it
-- only if they are about its own step, or have failed.
CREATE OR REPLACE FUNCTION @schema@.is_held(c @schema@.saga_call)
RETURNS boolean LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN @schema@.is_unsent(c) OR EXISTS (
        SELECT FROM @schema@.inbox WHERE saga_id = c.saga_id
        AND (received_at <= coalesce(c.held_since, 'infinity') OR error IS NOT NULL
            OR starts_with((event_call).step || '.', c.step || '.')) IS TRUE);
END $$;

-- The earliest deadlines up to `until`, `max_rows` of each kind.
--
-- One that waits for a reply through the broker cannot fire during an outage, and one that has been held is
-- likely to be held again. Each kind has a list of its own, so that a backlog of those delays no other.
CREATE OR REPLACE FUNCTION @schema@.earliest_calls(max_rows integer, until timestamptz)
RETURNS TABLE (place tid, due timestamptz) LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY
    SELECT earliest.* FROM unnest('{f,t,f,t}'::boolean[], '{f,f,t,t}'::boolean[]) kind (is_remote, was_held), LATERAL (
        SELECT ctid, deadline FROM @schema@.saga_call
        WHERE (position IS NOT NULL) = is_remote AND (held_since IS NOT NULL) = was_held AND deadline <= until
        ORDER BY deadline LIMIT max_rows) earliest;
END $$;

-- Returns due deadlines, and puts off those that are `held`. A delay of 5 minutes raises an alert.
CREATE OR REPLACE FUNCTION @schema@.due_calls(max_rows integer, not_after timestamptz DEFAULT NULL)
RETURNS TABLE (the_saga uuid, step_name text, due timestamptz, through_broker boolean, held boolean)
LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    c @schema@.saga_call;
    since timestamptz;
    moment timestamptz := least(now(), not_after);
BEGIN
    FOR c IN
        SELECT * FROM @schema@.saga_call
        WHERE ctid = ANY (ARRAY(SELECT place FROM @schema@.earliest_calls(max_rows, moment)))
        ORDER BY deadline FOR UPDATE SKIP LOCKED
    LOOP
        held := @schema@.is_held(c);
        since := coalesce(c.held_since,
            CASE WHEN held THEN moment WHEN c.deadline < moment - interval '5 minutes' THEN c.deadline END);
        IF since < moment - interval '5 minutes' THEN
            INSERT INTO @schema@.alert (reason, name, saga_id)
            SELECT 'saga_delayed', name, id FROM @schema@.saga WHERE id = c.saga_id AND state <> 'stuck';
            since := 'infinity';
        END IF;
        UPDATE @schema@.saga_call
        SET held_since = since, deadline = CASE
            WHEN NOT held THEN deadline
            WHEN since = 'infinity' THEN moment + interval '1 minute'
            ELSE moment + least(greatest(moment - since, '200 milliseconds'), '10 seconds') END
        WHERE saga_id = c.saga_id AND step = c.step AND (held OR since IS DISTINCT FROM c.held_since);
        RETURN QUERY SELECT c.saga_id, c.step, c.deadline, c.position IS NOT NULL, held;
    END LOOP;
END $$;

-- Moves a deadline that could not fire out of the others' way.
CREATE OR REPLACE FUNCTION @schema@.put_off_deadline(the_saga uuid, step_name text, until timestamptz, delay interval)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.saga_call SET deadline = now() + delay, held_since = coalesce(held_since, now())
    WHERE ctid = (
        SELECT ctid FROM @schema@.saga_call WHERE saga_id = the_saga AND step = step_name AND (deadline <= until) IS TRUE
        FOR UPDATE SKIP LOCKED);
END $$;

-- Locks the saga and clears the deadline, if that is still due and not held.
CREATE OR REPLACE FUNCTION @schema@.take_deadline(the_saga uuid, step_name text, until timestamptz)
RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    PERFORM FROM @schema@.saga WHERE id = the_saga FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        PERFORM @schema@.put_off_deadline(the_saga, step_name, until, '200 milliseconds');
        RETURN false;
    END IF;
    UPDATE @schema@.saga_call c SET deadline = NULL
    WHERE saga_id = the_saga AND step = step_name AND (deadline <= until AND NOT @schema@.is_held(c)) IS TRUE;
    RETURN FOUND;
END $$;
