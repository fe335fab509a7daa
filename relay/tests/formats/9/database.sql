--
-- PostgreSQL database dump
--



SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: outbox; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA outbox;


--
-- Name: claimed; Type: TYPE; Schema: outbox; Owner: -
--

CREATE TYPE outbox.claimed AS (
	id bigint,
	claim uuid,
	name text,
	payload bytea,
	content_type text,
	headers jsonb,
	properties jsonb,
	sender text,
	message_id text,
	ordering_key text,
	attempt integer,
	idempotency_key text,
	reply_token text,
	saga_id uuid,
	suspect boolean,
	ready_at timestamp with time zone
);


--
-- Name: delivery; Type: TYPE; Schema: outbox; Owner: -
--

CREATE TYPE outbox.delivery AS (
	sender text,
	message_id text,
	name text,
	exchange text,
	routing_key text,
	ordering_key text,
	content_type text,
	headers jsonb,
	properties jsonb,
	payload bytea
);


--
-- Name: outgoing; Type: TYPE; Schema: outbox; Owner: -
--

CREATE TYPE outbox.outgoing AS (
	route text,
	due timestamp with time zone,
	"position" bigint,
	created_at timestamp with time zone,
	mandatory boolean,
	message_id text,
	name text,
	exchange text,
	routing_key text,
	ordering_key text,
	content_type text,
	headers jsonb,
	properties jsonb,
	size integer,
	payload bytea
);


--
-- Name: act_for(text, bigint); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.act_for(call text, inbox_id bigint DEFAULT 0) RETURNS text
    LANGUAGE sql
    RETURN set_config('outbox.call'::text, ((call || ':'::text) || (inbox_id)::text), true);


--
-- Name: acting(integer); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.acting(part integer) RETURNS text
    LANGUAGE sql STABLE
    RETURN NULLIF(split_part(current_setting('outbox.call'::text, true), ':'::text, part), ''::text);


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: inbox; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.inbox (
    id bigint NOT NULL,
    received_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    run_at timestamp with time zone,
    next bigint,
    claim uuid,
    claimed_at timestamp with time zone,
    attempts integer DEFAULT 0 NOT NULL,
    suspect boolean DEFAULT false NOT NULL,
    dead boolean DEFAULT false NOT NULL,
    saga_id uuid,
    call text,
    error text,
    waits_for text,
    waiting_since timestamp with time zone,
    wait_until timestamp with time zone,
    sender text NOT NULL,
    message_id text NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    exchange text NOT NULL,
    routing_key text NOT NULL,
    ordering_key text COLLATE pg_catalog."C",
    content_type text,
    headers jsonb,
    properties jsonb,
    payload bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: answer(outbox.inbox, text, text, bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.answer(m outbox.inbox, outcome text, content_type text, body bytea) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    pair outbox.barrier[] := outbox.lock_barrier(m);
    first outbox.barrier := pair[1];
    own outbox.barrier := pair[2];
    undo outbox.inbox;
BEGIN
    -- A success is a fact, so it is recorded even over a refusal or an undo.
    IF own.state = 'ok' OR outcome = 'refused' AND (own.state = 'unknown'
        OR outbox.generation_of(m.call) < own.generation
        OR own.state = 'refused' AND outbox.generation_of(m.call) = own.generation)
    THEN
        IF own.state IN ('ok', 'refused') AND outbox.generation_of(m.call) >= own.generation THEN
            PERFORM outbox.send_reply(m, own.state, own.content_type, own.reply);
        END IF;
        RETURN false;
    END IF;
    IF octet_length(body) > 1024 THEN
        PERFORM outbox.check_payload(body);
    END IF;
    UPDATE outbox.barrier b
    SET state = outcome, generation = greatest(generation, outbox.generation_of(m.call)), reply = body,
        content_type = answer.content_type, command = CASE WHEN direction <> 'do' OR outcome <> 'ok' THEN command END
    WHERE step = own.step AND direction = own.direction;
    PERFORM outbox.send_reply(m, outcome, content_type, body);

    IF outcome = 'ok' AND own.direction = 'do' AND (own.undone OR own.state = 'refused' AND own.generation >= outbox.generation_of(m.call)) THEN
        INSERT INTO outbox.alert (reason, name) VALUES ('late_success', m.name || ' (' || m.call || ')');
        SELECT (command).* INTO undo FROM outbox.barrier WHERE step = own.step AND direction = 'undo';
        IF undo.call IS NOT NULL THEN
            INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type,
                headers, properties, payload)
            VALUES (clock_timestamp(), format('saga:%s:undo-again:0', own.step), undo.sender, gen_random_uuid(), undo.name,
                undo.exchange, undo.routing_key, undo.content_type, undo.headers - 'outbox-expires', undo.properties,
                undo.payload);
        END IF;
    END IF;
    RETURN true;
END $$;


--
-- Name: attend(text[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.attend(names text[]) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox;
BEGIN
    INSERT INTO outbox.handler
    SELECT n FROM unnest(names) n WHERE (SELECT true FROM outbox.handler WHERE name = n) IS NULL ORDER BY n
    ON CONFLICT DO NOTHING;
    UPDATE outbox.handler SET seen_at = now(), since = CASE WHEN seen_at > now() - interval '1 minute' THEN since ELSE now() END
    WHERE name = ANY (ARRAY(
        SELECT name FROM outbox.handler WHERE name = ANY (names) AND seen_at < now() - interval '1 second'
        FOR UPDATE SKIP LOCKED));

    FOR m IN
        SELECT * FROM outbox.inbox WHERE claim IS NOT NULL AND run_at <= clock_timestamp() AND name = ANY (names)
        FOR UPDATE SKIP LOCKED
    LOOP
        IF m.suspect AND pg_postmaster_start_time() < m.claimed_at AND NOT EXISTS (
            SELECT FROM outbox.lease
            WHERE steady_since > m.claimed_at OR expires_at BETWEEN m.claimed_at AND clock_timestamp())
        THEN
            PERFORM outbox.fail(m.id, m.claim, 'its worker died or stopped answering, more than once, while it ran');
        END IF;
        UPDATE outbox.inbox SET claim = NULL, suspect = true WHERE id = m.id AND NOT dead;
    END LOOP;
    RETURN EXISTS (
        SELECT FROM outbox.inbox WHERE suspect AND claim IS NULL AND run_at <= clock_timestamp() AND name = ANY (names));
END $$;


--
-- Name: backoff(integer, interval); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.backoff(failures integer, base interval DEFAULT NULL::interval) RETURNS interval
    LANGUAGE sql
    AS $$
    SELECT make_interval(secs => (1 - random() / 4)
        * least(first * 2 ^ least(failures - 1, 40), greatest(first, 300)))
    FROM (SELECT extract(epoch FROM coalesce(base, retry_base))::float8 FROM outbox.service) s (first)
$$;


--
-- Name: begin(bigint, uuid, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.begin(id bigint, claim uuid, external boolean DEFAULT false) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox;
    pair outbox.barrier[];
    first outbox.barrier;
    own outbox.barrier;
    verdict text;
BEGIN
    -- The usual call is a saga's first for its step, and nothing stands against it.
    INSERT INTO outbox.barrier (step, direction, state)
    SELECT outbox.step_of(i.call), 'do', 'none' FROM (
        SELECT call, headers FROM outbox.inbox WHERE inbox.id = begin.id AND (inbox.claim = begin.claim) IS TRUE) i
    WHERE NOT external AND i.call LIKE 'saga:%:do:0'
      AND NOT outbox.is_before(i.headers ->> 'outbox-first-sent', (SELECT barrier_horizon FROM outbox.service))
      AND NOT outbox.is_before(i.headers ->> 'outbox-expires', statement_timestamp())
      AND (SELECT true FROM outbox.released WHERE saga_id = split_part(i.call, ':', 2)::uuid) IS NULL
    ON CONFLICT DO NOTHING RETURNING outbox.act_for('saga:' || step || ':do:0', begin.id) INTO verdict;
    IF FOUND THEN
        RETURN true;
    END IF;
    SELECT * INTO m FROM outbox.inbox i WHERE i.id = begin.id;
    IF m.claim IS DISTINCT FROM claim THEN
        RETURN false;
    ELSIF m.call IS NULL THEN
        RETURN true;
    END IF;
    pair := outbox.lock_barrier(m);
    first := pair[1];
    own := pair[2];
    verdict := outbox.verdict(first, own, outbox.generation_of(m.call),
        (first.attempt IS NOT NULL OR own.attempt IS NOT NULL) AND EXISTS (
            SELECT FROM outbox.barrier b WHERE b.step = first.step AND b.attempt <> m.id AND b.state = 'open'
            AND (SELECT i.claim IS NOT NULL AND i.run_at > clock_timestamp() FROM outbox.inbox i WHERE i.id = b.attempt)),
        outbox.is_before(m.headers ->> 'outbox-expires', clock_timestamp()),
        EXISTS (SELECT FROM outbox.released WHERE saga_id = split_part(m.call, ':', 2)::uuid));

    IF verdict IN ('run', 'nothing to undo') AND own.direction <> 'do' THEN
        UPDATE outbox.barrier SET undone = true WHERE step = first.step AND direction = 'do';
    END IF;
    CASE verdict
    WHEN 'run' THEN
        IF external OR own.state = 'refused' OR own.direction <> 'do' THEN
            UPDATE outbox.barrier
            SET generation = outbox.generation_of(m.call), attempt = CASE WHEN external THEN m.id END,
                state = CASE WHEN external OR state = 'open' THEN 'open' ELSE 'none' END,
                command = CASE WHEN external OR first.state <> 'ok' THEN m END
            WHERE step = own.step AND direction = own.direction;
        END IF;
        IF m.call LIKE 'saga:%' THEN
            PERFORM outbox.act_for(m.call, m.id);
        END IF;
        RETURN true;
    WHEN 'wait' THEN
        PERFORM outbox.postpone(id, claim, '250 milliseconds');
        RETURN false;
    WHEN 'repeat' THEN
        PERFORM outbox.send_reply(m, own.state, own.content_type, own.reply);
    WHEN 'nothing to undo' THEN
        PERFORM outbox.send_reply(m, 'ok', 'application/json', 'null');
    WHEN 'ignore' THEN
        NULL;
    ELSE
        PERFORM outbox.send_reply(m, 'failed', 'text/plain', convert_to(CASE verdict
            WHEN 'undone' THEN 'the step came after its undo'
            WHEN 'released' THEN 'the step came after its saga had ended'
            WHEN 'pruned' THEN 'the step is older than this service''s records, so its outcome is unknown'
            ELSE 'the command expired before it could start' END, 'UTF8'));
    END CASE;
    PERFORM outbox.remove_from_inbox(id, claim);
    RETURN false;
END $$;


--
-- Name: body_of_reply(text, bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.body_of_reply(outcome text, body bytea) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN CASE WHEN (outcome = ANY (ARRAY['ok'::text, 'refused'::text, 'failed'::text])) THEN body ELSE convert_to((('the reply''s header outbox-outcome is '::text || COALESCE(quote_literal("left"(outcome, 40)), 'missing'::text)) || ': set it to ok, refused or failed'::text), 'UTF8'::name) END;


--
-- Name: parked; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.parked (
    due timestamp with time zone NOT NULL,
    "position" bigint NOT NULL,
    xact xid8 NOT NULL,
    created_at timestamp with time zone NOT NULL,
    mandatory boolean NOT NULL,
    message_id text NOT NULL,
    name text,
    exchange text NOT NULL,
    routing_key text NOT NULL,
    ordering_key text,
    content_type text,
    headers jsonb,
    properties jsonb,
    payload bytea NOT NULL,
    turn bigint NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    error text,
    retry_at timestamp with time zone,
    state text DEFAULT 'pending'::text NOT NULL,
    CONSTRAINT parked_state_check CHECK ((state = ANY (ARRAY['pending'::text, 'dead'::text, 'discarded'::text])))
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: bury_parked(outbox.parked, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.bury_parked(p outbox.parked, reason text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    INSERT INTO outbox.dead_letter (origin, place, attempts, reason, error, message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload)
    VALUES ('outbox', p.position, p.attempts, reason, p.error, p.message_id, coalesce(p.name, p.routing_key), p.exchange,
        p.routing_key, p.ordering_key, p.content_type, p.headers, p.properties, p.payload);
    INSERT INTO outbox.alert (reason, name) VALUES (reason, coalesce(p.name, p.routing_key));
    UPDATE outbox.parked SET state = 'dead', retry_at = NULL, payload = '' WHERE position = p.position;
END $$;


--
-- Name: bury_unhandled(integer); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.bury_unhandled(max_rows integer) RETURNS integer
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    long_ago timestamptz := now() - interval '1 hour';
    waiting text;
    m outbox.inbox;
    buried integer := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM outbox.handler WHERE since <= long_ago AND seen_at > now() - interval '1 minute') THEN
        RETURN 0;
    END IF;
    FOR waiting IN
        SELECT name FROM (
            SELECT name FROM outbox.ready_names()
            UNION SELECT name FROM outbox.inbox WHERE (claim IS NOT NULL OR suspect) AND run_at <= long_ago) n
        WHERE name NOT LIKE 'outbox.saga:%'
          AND NOT EXISTS (SELECT FROM outbox.handler h WHERE h.name = n.name AND seen_at > long_ago)
    LOOP
        UPDATE outbox.inbox SET claim = NULL, suspect = false
        WHERE (claim IS NOT NULL OR suspect) AND run_at <= long_ago AND name = waiting;
        FOR m IN
            SELECT * FROM outbox.inbox WHERE name = waiting AND run_at <= long_ago AND claim IS NULL AND NOT suspect
            ORDER BY run_at LIMIT max_rows - buried FOR UPDATE SKIP LOCKED
        LOOP
            m.error := 'no worker has had a handler for this name for an hour: add one, or unsubscribe';
            PERFORM outbox.give_up(m, 'unhandled');
            buried := buried + 1;
        END LOOP;
        EXIT WHEN buried >= max_rows;
    END LOOP;
    RETURN buried;
END $$;


--
-- Name: call_expiry(uuid, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.call_expiry(the_saga uuid, step_name text) RETURNS text
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN (SELECT CASE WHEN outbox.is_unsent(c) THEN 'after it has been sent'
                        WHEN expires_at > clock_timestamp() THEN outbox.rfc3339(expires_at) END
            FROM outbox.saga_call c WHERE saga_id = the_saga AND step = step_name);
END $$;


--
-- Name: check_fence(bigint); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.check_fence(held bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM FROM outbox.lease WHERE fence = held FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'another relay has taken over' USING ERRCODE = 'OB001';
    END IF;
END $$;


--
-- Name: check_headers(jsonb); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.check_headers(headers jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $_$
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        PERFORM outbox.reject('headers', 'must be a JSON object, such as {"tenant": "acme"}');
    ELSIF headers @? 'strict $.**{9}' THEN
        PERFORM outbox.reject('headers', 'nest more than 8 deep: move that data to the payload');
    ELSIF octet_length(headers::text) > 32768 THEN
        PERFORM outbox.reject('headers', 'take more than 32 KiB as JSON: move that data to the payload');
    ELSIF headers @? 'strict $.** ? (@.type() == "number") ? (@ > 9223372036854775807 || @ < -9223372036854775808)' THEN
        PERFORM outbox.reject('headers', 'have a number that does not fit in 64 bits: send it as a string');
    ELSIF headers ? 'outbox-ordering-key' THEN
        PERFORM outbox.reject('headers', 'may not set outbox-ordering-key: pass ordering_key instead');
    ELSIF headers ?| '{CC,BCC}' AND headers @? 'strict $.keyvalue() ? (@.key == "CC" || @.key == "BCC")
            ? (@.value.type() != "array" || exists(@.value[*] ? (@.type() != "string")))' THEN
        PERFORM outbox.reject('headers', 'CC and BCC are routing keys to RabbitMQ: make each an array of strings');
    ELSIF octet_length(headers::text) > 255 THEN
        PERFORM outbox.check_name('a name in headers', name #>> '{}')
        FROM jsonb_path_query(headers, 'strict $.** ? (@.type() == "object").keyvalue().key') name
        WHERE octet_length(name #>> '{}') > 255;
    END IF;
END $_$;


--
-- Name: check_name(text, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.check_name(field text, value text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF value IS NULL THEN
        PERFORM outbox.reject(field, 'is NULL: give it a value');
    ELSIF octet_length(value) > 255 THEN
        PERFORM outbox.reject(field,
            format('has %s bytes: shorten it to 255 or fewer', octet_length(value)));
    END IF;
END $$;


--
-- Name: check_payload(bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.check_payload(payload bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    most integer := (SELECT max_payload FROM outbox.service);
BEGIN
    IF payload IS NULL THEN
        PERFORM outbox.reject('payload', 'is NULL: pass '''' for an empty body');
    ELSIF octet_length(payload) > most THEN
        PERFORM outbox.reject('payload', format(
            'has %s bytes, over the limit of %s: send a reference to the data, or raise OUTBOX_MAX_PAYLOAD',
            octet_length(payload), most));
    END IF;
END $$;


--
-- Name: check_properties(jsonb); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.check_properties(properties jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $_$
DECLARE
    name text;
    value jsonb;
    most bigint;
BEGIN
    IF jsonb_typeof(properties) <> 'object' THEN
        PERFORM outbox.reject('properties', 'must be a JSON object, such as {"priority": 5}');
    END IF;
    FOR name, value IN SELECT * FROM jsonb_each(jsonb_strip_nulls(properties)) LOOP
        IF name IN ('content_type', 'content_encoding', 'correlation_id', 'reply_to', 'type') THEN
            IF jsonb_typeof(value) <> 'string' THEN
                PERFORM outbox.reject('properties.' || name, 'must be a string');
            END IF;
            PERFORM outbox.check_name('properties.' || name, value #>> '{}');
        ELSIF name IN ('priority', 'expiration') THEN
            most := CASE name WHEN 'priority' THEN 255 ELSE 4294967295 END;
            IF (CASE WHEN value #>> '{}' ~ '^[0-9]{1,10}$' THEN (value #>> '{}')::bigint > most ELSE true END) THEN
                PERFORM outbox.reject('properties.' || name, format('must be a whole number%s from 0 to %s',
                    CASE name WHEN 'expiration' THEN ' of milliseconds' END, most));
            END IF;
        ELSE
            PERFORM outbox.reject('properties.' || left(name, 60), 'cannot be set: use content_type, '
                'content_encoding, correlation_id, reply_to, type, priority or expiration, or put it in headers');
        END IF;
    END LOOP;
END $_$;


--
-- Name: claim(text[], integer, interval, boolean, timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.claim(names text[], max_rows integer DEFAULT 1, hold interval DEFAULT '00:00:30'::interval, alone boolean DEFAULT true, since timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS SETOF outbox.claimed
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    token uuid := gen_random_uuid();
    moment timestamptz;
    ids bigint[];
    oldest timestamptz;
BEGIN
    IF (SELECT count(*) FROM outbox.handler h WHERE h.name = ANY (names) AND seen_at > now() - interval '2 seconds')
        < cardinality(names)
    THEN
        PERFORM outbox.attend(names);
    END IF;
    moment := clock_timestamp();
    IF alone THEN
        SELECT ARRAY[i.id] INTO ids FROM outbox.inbox i
        WHERE i.suspect AND i.claim IS NULL AND run_at <= moment AND i.name = ANY (names)
        ORDER BY run_at LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    IF ids IS NULL THEN
        -- Names take turns, so that a flood of one does not starve the others.
        SELECT array_agg(id), min(run_at) INTO ids, oldest FROM (
            SELECT id, run_at, size, sum(size) OVER (ORDER BY turn, run_at, id ROWS UNBOUNDED PRECEDING) AS total
            FROM unnest(names) wanted, LATERAL (
                SELECT *, row_number() OVER (ORDER BY run_at, id) AS turn FROM (
                    SELECT i.id, run_at, octet_length(i.payload) AS size FROM outbox.inbox i
                    WHERE i.name = wanted AND run_at BETWEEN coalesce(claim.since, '-infinity') AND moment
                      AND i.claim IS NULL AND NOT i.suspect
                    ORDER BY run_at, i.id LIMIT max_rows FOR UPDATE SKIP LOCKED) oldest) ready
            ORDER BY turn, run_at, id LIMIT max_rows) batch
        WHERE total - size < 8388608;
    END IF;
    IF ids IS NOT NULL THEN
        RETURN QUERY
        UPDATE outbox.inbox i SET claim = token, claimed_at = moment, run_at = moment + hold WHERE i.id = ANY (ids)
        RETURNING i.id, i.claim, i.name, i.payload, i.content_type, i.headers, i.properties, i.sender, i.message_id,
            i.ordering_key, i.attempts + 1, coalesce(i.call, i.sender || ':' || i.message_id), i.call, i.saga_id, i.suspect, oldest;
    END IF;
END $$;


--
-- Name: claim_lost(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.claim_lost() RETURNS outbox.inbox
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RAISE 'outbox: the claim has run out, and another worker has the message: roll back' USING ERRCODE = 'OB002';
END $$;


--
-- Name: close_dead_letter(bigint, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.close_dead_letter(letter bigint, replay boolean) RETURNS text
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    d outbox.dead_letter;
BEGIN
    DELETE FROM outbox.dead_letter WHERE id = letter AND origin <> 'saga' RETURNING * INTO d;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF d.origin = 'outbox' THEN
        UPDATE outbox.parked
        SET state = CASE WHEN replay THEN 'pending' ELSE 'discarded' END, attempts = 0, error = NULL, retry_at = now(),
            payload = CASE WHEN replay THEN d.payload ELSE '' END
        WHERE position = d.place;
    ELSIF replay THEN
        UPDATE outbox.inbox SET dead = false, attempts = 0, error = NULL, run_at = now(), payload = d.payload
        WHERE id = d.place;
    ELSE
        PERFORM outbox.remove_from_inbox(d.place);
    END IF;
    RETURN concat_ws(' ', '#' || d.id, d.name, d.message_id, d.ordering_key);
END $$;


--
-- Name: complete(bigint, uuid, bytea, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.complete(id bigint, claim uuid, reply bytea DEFAULT '\x6e756c6c'::bytea, content_type text DEFAULT 'application/json'::text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    -- A NULL claim must not pass for none.
    m outbox.inbox := outbox.remove_from_inbox(id, coalesce(claim, '00000000-0000-0000-0000-000000000000'));
BEGIN
    IF m.call IS NULL THEN
        RETURN;
    END IF;
    -- The usual call: outbox.begin has just made its record, and nothing else has happened to it.
    UPDATE outbox.barrier b SET state = 'ok', reply = complete.reply, content_type = complete.content_type
    WHERE step = outbox.step_of(m.call) AND direction = 'do' AND (m.call LIKE '%:do:0' AND state = 'none' AND NOT undone
        AND touched_at = now() AND octet_length(complete.reply) <= 1024 AND octet_length(complete.content_type) <= 255) IS TRUE;
    IF FOUND THEN
        PERFORM outbox.send_reply(m, 'ok', content_type, reply);
    -- Only outbox.begin can have written the record in this transaction, or opened an attempt.
    ELSIF EXISTS (
        SELECT FROM outbox.barrier WHERE step = outbox.step_of(m.call) AND direction = outbox.direction_of(m.call)
        AND (touched_at = now() OR attempt IS NOT NULL))
    THEN
        PERFORM outbox.check_name('content_type', content_type), outbox.answer(m, 'ok', content_type, reply);
    ELSE
        RAISE 'outbox: call outbox.begin first, in the same transaction, so that a command takes effect only once';
    END IF;
END $$;


--
-- Name: complete_news(bigint[], uuid[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.complete_news(ids bigint[], claims uuid[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    removed integer;
BEGIN
    DELETE FROM outbox.inbox WHERE id = ANY (ids) AND (claim = claims[array_position(ids, id)]) IS TRUE;
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed < cardinality(ids) THEN
        PERFORM outbox.claim_lost();
    END IF;
END $$;


--
-- Name: defer(bigint, uuid); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.defer(id bigint, claim uuid) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox := outbox.own(id, claim);
BEGIN
    m.payload := '';
    UPDATE outbox.barrier SET state = 'deferred', command.call = m.call, command.sender = m.sender, command.name = m.name,
        command.properties = m.properties, command.headers = m.headers, generation = outbox.generation_of(m.call)
    WHERE step = outbox.step_of(m.call) AND direction = outbox.direction_of(m.call) AND state IN ('none', 'open');
    PERFORM outbox.remove_from_inbox(id);
END $$;


--
-- Name: direction_of(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.direction_of(call text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN split_part(call, ':'::text, 4);


--
-- Name: due_calls(integer); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.due_calls(max_rows integer) RETURNS TABLE(the_saga uuid, step_name text, due timestamp with time zone, through_broker boolean)
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


--
-- Name: put(text, bytea, text, text, text, jsonb, jsonb, timestamp with time zone, text, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.put(routing_key text, payload bytea, content_type text, exchange text, ordering_key text, headers jsonb, properties jsonb, deliver_at timestamp with time zone, message_id text, mandatory boolean) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    name text;
BEGIN
    IF message_id IS NULL THEN
        message_id := gen_random_uuid();
    END IF;
    IF (octet_length(routing_key || exchange || coalesce(ordering_key, '') || nullif(message_id, '')) <= 255
        AND octet_length(payload) <= 1024 AND exchange <> 'outbox.commands'
        AND headers IS NULL AND properties IS NULL AND deliver_at IS NULL) IS NOT TRUE
    THEN
        PERFORM outbox.check_name('routing_key', routing_key), outbox.check_name('exchange', exchange),
            outbox.check_name('message_id', message_id), outbox.check_payload(payload),
            outbox.check_name('ordering_key', coalesce(ordering_key, ''));
        IF message_id = '' THEN
            PERFORM outbox.reject('message_id', 'is empty: leave it out to get a new UUID');
        ELSIF NOT isfinite(deliver_at) THEN
            PERFORM outbox.reject('deliver_at', 'is infinite: give a time, or leave it out to send now');
        END IF;
        headers := nullif(nullif(headers, 'null'), '{}');
        IF headers IS NOT NULL THEN
            PERFORM outbox.check_headers(headers);
        END IF;
        IF properties <> 'null' THEN
            PERFORM outbox.check_properties(properties);
            name := properties ->> 'type';
            content_type := coalesce(properties ->> 'content_type', content_type);
            properties := nullif(jsonb_strip_nulls(properties) - 'type' - 'content_type', '{}');
        ELSE
            properties := NULL;
        END IF;
        IF deliver_at <= clock_timestamp() THEN
            deliver_at := NULL;
        END IF;
        -- Only the relay may append to a key's line in the inbox, so a keyed command takes the broker.
        IF exchange = 'outbox.commands' AND ordering_key IS NULL AND routing_key = (SELECT s.name FROM outbox.service s) THEN
            PERFORM outbox.receive(routing_key, message_id, coalesce(name, routing_key), exchange, routing_key,
                NULL, content_type, headers, properties, payload, deliver_at);
            RETURN message_id;
        END IF;
    END IF;

    INSERT INTO outbox.message
        (due, mandatory, message_id, name, exchange, routing_key, ordering_key, content_type, headers, properties, payload)
    VALUES (coalesce(deliver_at, '-infinity'), coalesce(mandatory, true), message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload);
    RETURN message_id;
END $$;


--
-- Name: enqueue(text, bytea, text, text, jsonb, jsonb, timestamp with time zone, text, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.enqueue(routing_key text, payload bytea, exchange text DEFAULT 'outbox.events'::text, ordering_key text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, properties jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, message_id text DEFAULT NULL::text, mandatory boolean DEFAULT true) RETURNS text
    LANGUAGE sql
    RETURN outbox.put(routing_key, payload, 'application/octet-stream'::text, exchange, ordering_key, headers, properties, deliver_at, message_id, mandatory);


--
-- Name: enqueue(text, json, text, text, jsonb, jsonb, timestamp with time zone, text, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.enqueue(routing_key text, payload json, exchange text DEFAULT 'outbox.events'::text, ordering_key text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, properties jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, message_id text DEFAULT NULL::text, mandatory boolean DEFAULT true) RETURNS text
    LANGUAGE sql
    RETURN outbox.put(routing_key, convert_to((payload)::text, 'UTF8'::name), 'application/json'::text, exchange, ordering_key, headers, properties, deliver_at, message_id, mandatory);


--
-- Name: enqueue(text, jsonb, text, text, jsonb, jsonb, timestamp with time zone, text, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.enqueue(routing_key text, payload jsonb, exchange text DEFAULT 'outbox.events'::text, ordering_key text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, properties jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, message_id text DEFAULT NULL::text, mandatory boolean DEFAULT true) RETURNS text
    LANGUAGE sql
    RETURN outbox.put(routing_key, convert_to((payload)::text, 'UTF8'::name), 'application/json'::text, exchange, ordering_key, headers, properties, deliver_at, message_id, mandatory);


--
-- Name: enqueue(text, text, text, text, jsonb, jsonb, timestamp with time zone, text, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.enqueue(routing_key text, payload text, exchange text DEFAULT 'outbox.events'::text, ordering_key text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, properties jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, message_id text DEFAULT NULL::text, mandatory boolean DEFAULT true) RETURNS text
    LANGUAGE sql
    RETURN outbox.put(routing_key, convert_to(payload, 'UTF8'::name), 'text/plain'::text, exchange, ordering_key, headers, properties, deliver_at, message_id, mandatory);


--
-- Name: fail(bigint, uuid, text, text, integer, interval); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.fail(id bigint, claim uuid, error text, reason text DEFAULT 'handler_failed'::text, max_attempts integer DEFAULT NULL::integer, retry_base interval DEFAULT NULL::interval) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox;
BEGIN
    IF (reason IN ('handler_failed', 'undecodable')) IS NOT TRUE THEN
        PERFORM outbox.reject('reason', 'must be handler_failed or undecodable');
    END IF;
    UPDATE outbox.inbox i
    SET claim = NULL, suspect = false, attempts = attempts + 1, error = left(coalesce(fail.error, ''), 2000),
        run_at = clock_timestamp() + outbox.backoff(attempts + 1, retry_base)
    WHERE i.id = fail.id AND (i.claim = fail.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM outbox.leave_line(m);
    END IF;
    IF m.attempts >= coalesce(max_attempts, (SELECT s.max_attempts FROM outbox.service s)) THEN
        PERFORM outbox.give_up(m, reason);
    END IF;
END $$;


--
-- Name: fail_parked(bigint, bigint[], timestamp with time zone[], text[], text[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.fail_parked(fence bigint, positions bigint[], created timestamp with time zone[], reasons text[], errors text[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    me outbox.service := (SELECT s FROM outbox.service s);
    failed record;
    p outbox.parked;
BEGIN
    PERFORM outbox.check_fence(fence);
    FOR failed IN
        SELECT * FROM unnest(positions, created, reasons, errors) f (position, created_at, reason, error)
    LOOP
        UPDATE outbox.parked
        SET attempts = attempts + 1, error = failed.error, retry_at = clock_timestamp() + outbox.backoff(attempts + 1)
        WHERE position = failed.position AND (created_at = failed.created_at) IS TRUE RETURNING * INTO p;
        CONTINUE WHEN NOT FOUND OR p.attempts < me.max_attempts;
        IF p.properties ? 'saga_command' THEN
            DELETE FROM outbox.parked WHERE position = p.position;
            PERFORM outbox.tell_saga(p.properties ->> 'correlation_id', 'failed', NULL,
                convert_to(failed.reason || ': ' || failed.error, 'UTF8'));
        ELSE
            PERFORM outbox.bury_parked(p, failed.reason);
        END IF;
    END LOOP;
END $$;


--
-- Name: saga; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.saga (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    updated_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    ended_at timestamp with time zone,
    version integer NOT NULL,
    name text NOT NULL,
    key text NOT NULL,
    state text NOT NULL,
    step text,
    progress jsonb NOT NULL,
    input text NOT NULL,
    data text NOT NULL,
    trace jsonb DEFAULT '{}'::jsonb NOT NULL
)
WITH (fillfactor='80', autovacuum_vacuum_scale_factor='0.02');


--
-- Name: find_saga(text, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.find_saga(name text, key text) RETURNS SETOF outbox.saga
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN QUERY SELECT * FROM outbox.saga s WHERE s.name = find_saga.name AND s.key = find_saga.key;
END $$;


--
-- Name: first_in_line(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.first_in_line(resource text) RETURNS outbox.inbox
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN (SELECT i FROM outbox.inbox i WHERE waits_for = resource AND wait_until > clock_timestamp() ORDER BY waiting_since LIMIT 1);
END $$;


--
-- Name: forget_saga(uuid); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.forget_saga(the_saga uuid) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


--
-- Name: generation_of(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.generation_of(call text) RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN (split_part(call, ':'::text, 5))::integer;


--
-- Name: give_up(outbox.inbox, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.give_up(m outbox.inbox, reason text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    IF m.call LIKE 'saga:%' AND outbox.direction_of(m.call) <> 'undo-again' THEN
        -- Its saga decides what follows.
        PERFORM outbox.send_reply(m, 'failed', 'text/plain', convert_to(m.error, 'UTF8'));
        PERFORM outbox.remove_from_inbox(m.id);
        RETURN;
    END IF;
    UPDATE outbox.inbox SET dead = true, run_at = NULL, payload = CASE WHEN saga_id IS NULL THEN '' ELSE payload END
    WHERE id = m.id;
    IF m.saga_id IS NOT NULL THEN
        PERFORM outbox.park_saga(m.saga_id, NULL, m.attempts, m.error);
    ELSE
        INSERT INTO outbox.dead_letter (origin, place, attempts, reason, error, sender, message_id, name, exchange,
            routing_key, ordering_key, content_type, headers, properties, payload)
        VALUES ('inbox', m.id, m.attempts, reason, m.error, m.sender, m.message_id, m.name, m.exchange, m.routing_key,
            m.ordering_key, m.content_type, m.headers, m.properties, m.payload);
        INSERT INTO outbox.alert (reason, name) VALUES (reason, m.name);
    END IF;
END $$;


--
-- Name: guard(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.guard() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    held outbox.lock;
    before bigint;
BEGIN
    SELECT * INTO held FROM outbox.lock
    WHERE resource = ANY (ARRAY[CASE WHEN TG_OP <> 'INSERT' THEN outbox.resource_of(OLD) END,
                                CASE WHEN TG_OP <> 'DELETE' THEN outbox.resource_of(NEW) END])
    ORDER BY saga_id::text IS NOT DISTINCT FROM outbox.acting(2) LIMIT 1;
    IF FOUND AND held.saga_id::text IS DISTINCT FROM outbox.acting(2) THEN
        PERFORM outbox.raise_locked(held.resource, held.saga_name, held.saga_id);
    ELSIF TG_OP = 'DELETE' THEN
        IF FOUND AND outbox.acting(4) = 'do' THEN
            PERFORM outbox.reject(held.resource, 'is locked, and others would see it gone before its saga ends: mark it as deleted instead');
        END IF;
        RETURN OLD;
    ELSIF TG_OP = 'UPDATE' THEN
        before := to_jsonb(OLD) ->> TG_ARGV[0];
        IF (to_jsonb(NEW) ->> TG_ARGV[0])::bigint <= before THEN
            RETURN jsonb_populate_record(NEW, jsonb_build_object(TG_ARGV[0], before + 1));
        END IF;
    END IF;
    RETURN NEW;
END $$;


--
-- Name: hasten_call(uuid, text, integer, interval); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.hasten_call(the_saga uuid, step_name text, failures integer, base interval) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    soon timestamptz := clock_timestamp() + outbox.backoff(failures, base);
BEGIN
    UPDATE outbox.saga_call SET deadline = least(deadline, soon), timeout = NULL WHERE saga_id = the_saga AND step = step_name;
END $$;


--
-- Name: in_stream(text, text, text[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.in_stream(key text, only_key text, skip_keys text[]) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (only_key IS NULL) THEN ((key IS NULL) OR (key <> ALL (skip_keys))) ELSE (key = only_key) END;


--
-- Name: rfc3339(timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.rfc3339(moment timestamp with time zone) RETURNS text
    LANGUAGE sql STABLE
    RETURN to_char((moment AT TIME ZONE 'UTC'::text), 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'::text);


--
-- Name: is_before(text, timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.is_before(header text, moment timestamp with time zone) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (((header ~~ '____-__-__T__:__:__.______Z'::text) AND ((header COLLATE "C") < outbox.rfc3339(moment))) IS TRUE);


--
-- Name: saga_call; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.saga_call (
    saga_id uuid NOT NULL,
    deadline timestamp with time zone,
    first_sent timestamp with time zone,
    expires_at timestamp with time zone,
    held_since timestamp with time zone,
    "position" bigint,
    timeout interval,
    step text NOT NULL,
    call text,
    service text,
    message_id text,
    name text,
    content_type text,
    payload bytea
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: is_held(outbox.saga_call); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.is_held(c outbox.saga_call) RETURNS boolean
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM outbox.inbox WHERE saga_id = c.saga_id) OR outbox.is_unsent(c);
END $$;


--
-- Name: is_saga_call(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.is_saga_call(call text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (call ~ '^saga:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}:[^:]+:(do|undo|undo-again):[0-9]{1,9}$'::text);


--
-- Name: is_unsent(outbox.saga_call); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.is_unsent(c outbox.saga_call) RETURNS boolean
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM outbox.message m WHERE due = '-infinity' AND m.position = c.position)
        OR EXISTS (SELECT FROM outbox.parked p WHERE p.position = c.position);
END $$;


--
-- Name: key_of(regclass); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.key_of(a_table regclass) RETURNS name[]
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT attname FROM pg_attribute WHERE attrelid = a_table AND attnum = key)
        FROM pg_index, unnest(indkey[0:indnkeyatts - 1]) key WHERE indrelid = a_table AND indisprimary);
END $$;


--
-- Name: leave_line(outbox.inbox); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.leave_line(m outbox.inbox) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    UPDATE outbox.inbox SET waits_for = NULL WHERE id = m.id;
    PERFORM outbox.wake(m.waits_for);
END $$;


--
-- Name: barrier; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.barrier (
    touched_at timestamp with time zone DEFAULT now() NOT NULL,
    attempt bigint,
    generation integer DEFAULT 0 NOT NULL,
    undone boolean DEFAULT false NOT NULL,
    step text NOT NULL COLLATE pg_catalog."C",
    direction text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL,
    content_type text,
    reply bytea,
    command outbox.inbox
)
WITH (autovacuum_vacuum_scale_factor='0.02');


--
-- Name: lock_barrier(outbox.inbox); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.lock_barrier(m outbox.inbox) RETURNS outbox.barrier[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    first outbox.barrier;
    own outbox.barrier;
BEGIN
    INSERT INTO outbox.barrier (step, direction, state)
    VALUES (outbox.step_of(m.call), 'do', CASE
        WHEN (SELECT outbox.is_before(m.headers ->> 'outbox-first-sent', barrier_horizon) FROM outbox.service)
        THEN 'unknown' ELSE 'none' END)
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now() RETURNING * INTO first;
    IF outbox.direction_of(m.call) = 'do' THEN
        RETURN ARRAY[first, first];
    END IF;
    INSERT INTO outbox.barrier (step, direction, state) VALUES (first.step, outbox.direction_of(m.call), 'none')
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now() RETURNING * INTO own;
    RETURN ARRAY[first, own];
END $$;


--
-- Name: lock; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.lock (
    since timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    saga_id uuid NOT NULL,
    saga_name text NOT NULL,
    resource text NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: lock_on(anyelement); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.lock_on(a_row anyelement) RETURNS outbox.lock
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    wanted text := outbox.resource_of(a_row);
BEGIN
    RETURN (SELECT l FROM outbox.lock l WHERE resource = wanted AND saga_id::text IS DISTINCT FROM outbox.acting(2));
END $$;


--
-- Name: lock_row(anyelement); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.lock_row(a_row anyelement) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $_$
DECLARE
    a_table regclass := outbox.table_of(a_row);
    version_column text := (SELECT convert_from(rtrim(tgargs, '\x00'), 'UTF8') FROM pg_trigger
        WHERE tgrelid = a_table AND tgname = 'outbox_guard' AND tgenabled <> 'D');
BEGIN
    IF version_column IS NULL THEN
        PERFORM outbox.reject(a_table::text, format('is not protected, so its locks would stop nobody: run SELECT outbox.protect(%L)', a_table));
    END IF;
    -- The trigger raises the version, so a writer with an older snapshot conflicts.
    EXECUTE format('UPDATE %s t SET %2$I = t.%2$I WHERE %3$s', a_table, version_column,
        (SELECT string_agg(format('t.%1$I = ($1).%1$I', key), ' AND ') FROM unnest(outbox.key_of(a_table)) key)) USING a_row;
    PERFORM outbox.take_lock(outbox.resource_of(a_row));
    RETURN true;
END $_$;


--
-- Name: lock_sagas(uuid[], boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.lock_sagas(ids uuid[], waits boolean) RETURNS TABLE(id uuid, state text, progress jsonb, data text, trace jsonb, plan jsonb)
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    IF waits THEN
        PERFORM FROM outbox.saga s WHERE s.id = ANY (ids) FOR UPDATE;
    END IF;
    RETURN QUERY
    SELECT s.id, s.state, s.progress, s.data, s.trace, CASE WHEN row_number() OVER () = 1
        THEN (SELECT definition FROM outbox.plan p WHERE p.name = s.name AND p.version = s.version) END
    FROM (SELECT * FROM outbox.saga locked WHERE locked.id = ANY (ids) AND (waits OR octet_length(locked.data) <= 32768)
          FOR UPDATE SKIP LOCKED) s;
END $$;


--
-- Name: may_have_more(pg_snapshot, timestamp with time zone, bigint, timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.may_have_more(seen pg_snapshot, after_due timestamp with time zone, after_position bigint, server_started timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN server_started <> pg_postmaster_start_time()
        OR EXISTS (SELECT FROM outbox.message WHERE xact >= pg_snapshot_xmax(seen))
        OR EXISTS (SELECT FROM outbox.message WHERE (due, position) > (after_due, after_position) AND due <= statement_timestamp())
        OR EXISTS (SELECT FROM outbox.parked WHERE retry_at <= statement_timestamp())
        OR EXISTS (SELECT FROM pg_snapshot_xip(seen) x WHERE pg_visible_in_snapshot(x, pg_current_snapshot()));
END $$;


--
-- Name: news_of_reply(text, text, jsonb); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.news_of_reply(call text, outcome text, headers jsonb) RETURNS jsonb
    LANGUAGE sql STABLE
    RETURN jsonb_build_object('news', 'reply', 'call', call, 'locks', COALESCE(((headers ->> 'outbox-locks'::text) = 'true'::text), false), 'outcome', CASE WHEN (outcome = ANY (ARRAY['ok'::text, 'refused'::text])) THEN outcome ELSE 'failed'::text END);


--
-- Name: own(bigint, uuid); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.own(id bigint, claim uuid) RETURNS outbox.inbox
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox;
BEGIN
    SELECT * INTO m FROM outbox.inbox i WHERE i.id = own.id FOR UPDATE;
    RETURN CASE WHEN m.claim = claim THEN m ELSE outbox.claim_lost() END;
END $$;


--
-- Name: park(bigint, timestamp with time zone[], bigint[], timestamp with time zone[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.park(fence bigint, dues timestamp with time zone[], positions bigint[], created timestamp with time zone[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.message;
BEGIN
    PERFORM outbox.check_fence(fence), set_config('synchronous_commit', 'off', true);
    FOR i IN 1 .. cardinality(positions) LOOP
        DELETE FROM outbox.message
        WHERE due = dues[i] AND position = positions[i] AND created_at = created[i] RETURNING * INTO m;
        CONTINUE WHEN NOT FOUND;
        IF m.ordering_key IS NOT NULL THEN
            INSERT INTO outbox.blocked_key VALUES (m.ordering_key) ON CONFLICT DO NOTHING;
        END IF;
        INSERT INTO outbox.parked SELECT m.*, nextval('outbox.parked_turn'), 0, NULL, CASE WHEN FOUND THEN now() END;
    END LOOP;
END $$;


--
-- Name: park_saga(uuid, text, integer, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.park_saga(the_saga uuid, step_name text, attempts integer, error text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


--
-- Name: plan_inbox(text, integer); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.plan_inbox(name text, version integer) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN ((('outbox.saga:'::text || name) || ':'::text) || (version)::text);


--
-- Name: post_to_saga(uuid, jsonb, text, bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.post_to_saga(the_saga uuid, news jsonb, content_type text DEFAULT NULL::text, body bytea DEFAULT '\x'::bytea) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    INSERT INTO outbox.inbox (run_at, saga_id, sender, message_id, name, exchange, routing_key, content_type, headers, payload)
    SELECT clock_timestamp(), s.id, '', s.id, outbox.plan_inbox(s.name, s.version), '', '', content_type, news || s.trace, body
    FROM outbox.saga s WHERE s.id = the_saga;
    RETURN FOUND;
END $$;


--
-- Name: postpone(bigint, uuid, interval); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.postpone(id bigint, claim uuid, delay interval DEFAULT '00:00:00'::interval) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox;
BEGIN
    UPDATE outbox.inbox i SET claim = NULL, suspect = false, run_at = clock_timestamp() + coalesce(delay, '0')
    WHERE i.id = postpone.id AND (i.claim = postpone.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM outbox.leave_line(m);
    END IF;
END $$;


--
-- Name: protect(regclass, name); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.protect(a_table regclass, version_column name DEFAULT 'version'::name) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    IF cardinality(outbox.key_of(a_table)) = 0 THEN
        PERFORM outbox.reject(a_table::text, 'has no primary key, by which its rows could be locked: add one');
    ELSIF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = a_table AND attname = version_column AND attnotnull
                      AND atttypid IN ('integer'::regtype, 'bigint'::regtype))
    THEN
        PERFORM outbox.reject(a_table::text, format('has no integer or bigint NOT NULL column %I: add one, or pass its name', version_column));
    END IF;
    EXECUTE format('CREATE OR REPLACE TRIGGER outbox_guard BEFORE INSERT OR UPDATE OR DELETE ON %s
        FOR EACH ROW EXECUTE FUNCTION outbox.guard(%L)', a_table, version_column);
END $$;


--
-- Name: prune(interval, interval, interval, integer); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.prune(keep_ids interval, keep_steps interval, keep_sagas interval, batch integer) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    ids integer;
    steps text[];
    releases integer;
    sagas integer;
BEGIN
    DELETE FROM outbox.seen WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM outbox.seen WHERE seen_at < now() - keep_ids ORDER BY seen_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS ids = ROW_COUNT;

    DELETE FROM outbox.released WHERE saga_id = ANY (ARRAY(
        SELECT saga_id FROM outbox.released WHERE at < now() - keep_steps ORDER BY at LIMIT batch));
    GET DIAGNOSTICS releases = ROW_COUNT;
    PERFORM outbox.release_stragglers();

    steps := ARRAY(
        SELECT step FROM outbox.barrier b WHERE length(direction) = 2 AND touched_at < now() - keep_steps
        AND NOT EXISTS (SELECT FROM outbox.barrier owed WHERE owed.step = b.step AND owed.state = 'deferred' AND NOT b.undone OFFSET 0)
        ORDER BY touched_at LIMIT batch FOR UPDATE SKIP LOCKED);
    IF cardinality(steps) > 0 THEN
        -- The first send was timed by another database's clock, so leave a margin.
        UPDATE outbox.service SET barrier_horizon = greatest(barrier_horizon, now() - keep_steps * 0.9);
        DELETE FROM outbox.barrier WHERE step = ANY (steps);
    END IF;

    SELECT count(outbox.forget_saga(id)) INTO sagas FROM (
        SELECT id FROM outbox.saga WHERE ended_at < now() - keep_sagas
        ORDER BY ended_at LIMIT batch FOR UPDATE SKIP LOCKED) old;

    DELETE FROM outbox.audit WHERE ctid = ANY (ARRAY(SELECT ctid FROM outbox.audit WHERE at < now() - interval '1 year' LIMIT batch));
    DELETE FROM outbox.handler WHERE seen_at < now() - interval '30 days';
    RETURN greatest(ids, releases, cardinality(steps), sagas) = batch;
END $$;


--
-- Name: raise_locked(text, text, uuid); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.raise_locked(resource text, saga_name text, saga_id uuid) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RAISE 'outbox: % is locked by the saga % (%): try again when that has ended', resource, saga_name, saga_id
        USING ERRCODE = 'OB003', TABLE = resource, COLUMN = saga_name, CONSTRAINT = saga_id::text;
END $$;


--
-- Name: read_page(boolean, timestamp with time zone, bigint, pg_snapshot, text, text[], integer, bigint); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.read_page(delayed boolean, after_due timestamp with time zone, after_position bigint, seen pg_snapshot, only_key text, skip_keys text[], max_rows integer, max_bytes bigint) RETURNS SETOF outbox.outgoing
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    last_due timestamptz := CASE WHEN delayed THEN statement_timestamp() ELSE '-infinity' END;
    present pg_snapshot := pg_current_snapshot();
BEGIN
    -- Until a delayed message has been read, none can be behind the cursor.
    IF delayed AND after_due = '-infinity' THEN
        PERFORM FROM outbox.message m WHERE due > '-infinity' AND due <= last_due ORDER BY due LIMIT 1;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;
    RETURN QUERY
    SELECT CASE WHEN blocked THEN 'p' ELSE 's' END, due, page.position, created_at, mandatory, message_id, name,
        exchange, routing_key, ordering_key, content_type, headers, properties, size,
        CASE WHEN blocked THEN '' ELSE payload END
    FROM (
        SELECT m.*, sum(size) OVER (ORDER BY due, m.position ROWS UNBOUNDED PRECEDING) AS total,
            ordering_key IS NOT NULL AND (SELECT true FROM outbox.blocked_key LIMIT 1) IS NOT NULL AND EXISTS (
                SELECT FROM outbox.blocked_key b WHERE b.ordering_key = m.ordering_key OFFSET 0) AS blocked
        FROM (
            SELECT *, outbox.weight(payload, headers) AS size FROM (
                (SELECT late.* FROM (
                    SELECT pg_snapshot_xmax(seen), pg_snapshot_xmax(present) WHERE seen IS NOT NULL
                    UNION ALL
                    SELECT x, (x::text::bigint + 1)::text::xid8 FROM pg_snapshot_xip(seen) x
                    WHERE pg_visible_in_snapshot(x, present)
                 ) ended (low, high),
                 LATERAL (SELECT * FROM outbox.message WHERE xact >= low AND xact < high OFFSET 0) late
                 WHERE (due, late.position) <= (after_due, after_position) AND (due > '-infinity') = delayed
                   AND outbox.in_stream(ordering_key, only_key, skip_keys)
                 ORDER BY due, late.position LIMIT max_rows)
                UNION ALL
                (SELECT * FROM outbox.message ahead
                 WHERE (due, ahead.position) > (after_due, after_position) AND due <= last_due
                   AND outbox.in_stream(ordering_key, only_key, skip_keys)
                 ORDER BY due, ahead.position LIMIT max_rows)
            ) either ORDER BY due, either.position LIMIT max_rows
        ) m
    ) page
    WHERE total - size < max_bytes;
    -- Otherwise a cursor with only skipped rows ahead would pass over them on every read.
    IF cardinality(skip_keys) > 0 THEN
        RETURN QUERY
        SELECT 'e', due, m.position, created_at, false, '', NULL, '', '', NULL, NULL, NULL::jsonb, NULL::jsonb, 0, ''::bytea
        FROM outbox.message m WHERE (due, m.position) > (after_due, after_position) AND due <= last_due
        ORDER BY due DESC, m.position DESC LIMIT 1;
    END IF;
END $$;


--
-- Name: read_parked(bigint[], integer, bigint); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.read_parked(in_hand bigint[], max_rows integer, max_bytes bigint) RETURNS SETOF outbox.outgoing
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    head outbox.parked;
    p outbox.parked;
    size integer;
BEGIN
    FOR head IN
        SELECT * FROM outbox.parked due
        WHERE retry_at <= statement_timestamp() AND due.position NOT IN (SELECT unnest(in_hand)) ORDER BY retry_at
    LOOP
        FOR p IN
            SELECT head.* UNION ALL
            (SELECT * FROM outbox.parked WHERE ordering_key = head.ordering_key AND turn > head.turn
             ORDER BY turn LIMIT CASE head.attempts WHEN 0 THEN 63 ELSE 0 END)
        LOOP
            size := outbox.weight(p.payload, p.headers);
            RETURN NEXT (CASE p.state WHEN 'discarded' THEN 'd' ELSE 's' END, p.due, p.position, p.created_at,
                p.mandatory, p.message_id, p.name, p.exchange, p.routing_key, p.ordering_key, p.content_type,
                p.headers, p.properties, size, p.payload)::outbox.outgoing;
            max_rows := max_rows - 1;
            max_bytes := max_bytes - size;
            IF max_rows <= 0 OR max_bytes <= 0 THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;


--
-- Name: ready_names(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.ready_names() RETURNS TABLE(name text, since timestamp with time zone)
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    name := '';
    LOOP
        SELECT i.name, run_at INTO name, since FROM outbox.inbox i
        WHERE i.name >= ready_names.name AND run_at IS NOT NULL AND claim IS NULL AND NOT suspect ORDER BY i.name, run_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
        -- The least name after this one: names sort by their bytes, and none has a zero.
        name := name || chr(1);
    END LOOP;
END $$;


--
-- Name: receive_all(outbox.delivery[], timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.receive_all(deliveries outbox.delivery[], not_before timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    moment timestamptz := coalesce(not_before, clock_timestamp());
    releases uuid[];
BEGIN
    WITH delivered AS MATERIALIZED (
        SELECT d.*, saga.id AS saga_id, outbox.plan_inbox(saga.name, saga.version) AS plan_inbox, saga.trace
        FROM (
            -- Events often pass a correlation id along, so only what was addressed to us counts as a call.
            SELECT *, CASE WHEN exchange IN ('', 'outbox.commands') AND outbox.is_saga_call(properties ->> 'correlation_id')
                THEN properties ->> 'correlation_id' END AS saga_call,
                CASE WHEN name = 'outbox.release' AND outbox.is_saga_call('saga:' || (headers ->> 'outbox-saga-id') || ':-:do:0')
                THEN (headers ->> 'outbox-saga-id')::uuid END AS released
            FROM unnest(deliveries) WITH ORDINALITY OFFSET 0) d
        LEFT JOIN LATERAL (SELECT id, name, version, trace FROM outbox.saga WHERE id = split_part(saga_call, ':', 2)::uuid OFFSET 0) saga ON true
    ), news AS (
        INSERT INTO outbox.inbox (run_at, saga_id, sender, message_id, name, exchange, routing_key, content_type, headers, payload)
        SELECT moment, saga_id, '', saga_id, plan_inbox, '', '', content_type,
            outbox.news_of_reply(saga_call, headers ->> 'outbox-outcome', headers) || trace,
            outbox.body_of_reply(headers ->> 'outbox-outcome', payload)
        FROM delivered WHERE saga_id IS NOT NULL AND released IS NULL
    ), unseen AS (
        INSERT INTO outbox.seen (sender, message_id)
        SELECT sender, message_id FROM delivered WHERE saga_id IS NULL AND released IS NULL AND message_id <> ''
        ON CONFLICT DO NOTHING RETURNING sender, message_id
    ), fresh AS MATERIALIZED (
        SELECT *, nextval('outbox.inbox_id_seq') AS id,
            CASE WHEN octet_length(ordering_key) > 255 THEN encode(sha256(convert_to(ordering_key, 'UTF8')), 'hex')
                 ELSE ordering_key END COLLATE "C" AS key
        FROM delivered
        WHERE saga_id IS NULL AND released IS NULL AND (coalesce(message_id, '') = ''
            OR (sender, message_id) IN (SELECT * FROM unseen)
            AND ordinality IN (SELECT min(ordinality) FROM delivered WHERE saga_id IS NULL AND released IS NULL GROUP BY sender, message_id))
    ), appended AS (
        UPDATE outbox.inbox i SET next = first.id
        FROM (SELECT min(id) AS id, ARRAY(SELECT id FROM outbox.inbox WHERE ordering_key = key AND next IS NULL) AS last
              FROM fresh WHERE key IS NOT NULL GROUP BY key) first
        WHERE i.id = ANY (first.last) RETURNING first.id
    ), stored AS (
        INSERT INTO outbox.inbox (id, next, run_at, call, sender, message_id, name, exchange, routing_key, ordering_key,
            content_type, headers, properties, payload)
        OVERRIDING SYSTEM VALUE
        SELECT id, CASE WHEN key IS NOT NULL THEN lead(id) OVER line END,
            CASE WHEN key IS NULL OR lag(id) OVER line IS NULL AND id NOT IN (SELECT * FROM appended) THEN moment END,
            CASE WHEN exchange NOT IN ('', 'outbox.commands') OR (properties ? 'reply_to') IS NOT TRUE THEN NULL
                 WHEN saga_call IS NOT NULL AND headers ? 'outbox-saga-id' THEN saga_call
                 ELSE format('request:%s:-:do:0', gen_random_uuid()) END,
            sender, coalesce(nullif(message_id, ''), gen_random_uuid()::text), name, exchange, routing_key, key,
            content_type, headers, properties, payload
        FROM fresh WINDOW line AS (PARTITION BY key ORDER BY id)
    )
    SELECT array_agg(released) INTO releases FROM delivered WHERE released IS NOT NULL;
    IF releases IS NOT NULL THEN
        PERFORM outbox.release(saga) FROM unnest(releases) saga;
    END IF;
END $$;


--
-- Name: receive(text, text, text, text, text, text, text, jsonb, jsonb, bytea, timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.receive(sender text, message_id text, name text, exchange text, routing_key text, ordering_key text, content_type text, headers jsonb, properties jsonb, payload bytea, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS void
    LANGUAGE sql
    RETURN outbox.receive_all(ARRAY[ROW(sender, message_id, name, exchange, routing_key, ordering_key, content_type, headers, properties, payload)::outbox.delivery], run_at);


--
-- Name: refuse(bigint, uuid, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.refuse(id bigint, claim uuid, reason text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    m outbox.inbox := outbox.own(id, claim);
BEGIN
    IF m.call IS NULL OR outbox.direction_of(m.call) = 'undo-again' THEN
        PERFORM outbox.fail(id, claim, 'refused, with no sender waiting to hear it: ' || reason, max_attempts => 1);
    ELSE
        -- Since the rollback, another copy may have run and deferred its answer.
        IF (outbox.lock_barrier(m))[2].state <> 'deferred' THEN
            PERFORM outbox.answer(m, 'refused', 'text/plain', convert_to(left(reason, 2000), 'UTF8'));
        END IF;
        PERFORM outbox.remove_from_inbox(id);
    END IF;
END $$;


--
-- Name: reject(text, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.reject(field text, problem text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'outbox: % %', field, problem USING ERRCODE = 'invalid_parameter_value', COLUMN = field;
END $$;


--
-- Name: release(uuid); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.release(the_saga uuid) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    freed text;
BEGIN
    INSERT INTO outbox.released VALUES (the_saga) ON CONFLICT DO NOTHING;
    FOR freed IN DELETE FROM outbox.lock WHERE saga_id = the_saga RETURNING resource LOOP
        PERFORM outbox.wake(freed);
    END LOOP;
END $$;


--
-- Name: release_stragglers(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.release_stragglers() RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    PERFORM outbox.release(saga_id) FROM outbox.lock l
    WHERE since > now() - interval '5 minutes' AND (SELECT true FROM outbox.released r WHERE r.saga_id = l.saga_id);
END $$;


--
-- Name: remove_from_inbox(bigint, uuid); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.remove_from_inbox(finished bigint, held uuid DEFAULT NULL::uuid) RETURNS outbox.inbox
    LANGUAGE plpgsql
    AS $$
DECLARE
    m outbox.inbox;
BEGIN
    DELETE FROM outbox.inbox WHERE id = finished AND (held IS NULL OR claim = held) RETURNING * INTO m;
    IF NOT FOUND AND held IS NOT NULL THEN
        RETURN outbox.claim_lost();
    END IF;
    IF m.waits_for IS NOT NULL THEN
        PERFORM outbox.wake(m.waits_for);
    END IF;
    IF m.next IS NOT NULL THEN
        UPDATE outbox.inbox SET run_at = clock_timestamp() WHERE id = m.next;
    END IF;
    RETURN m;
END $$;


--
-- Name: remove_parked(bigint, bigint[], timestamp with time zone[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.remove_parked(fence bigint, positions bigint[], created timestamp with time zone[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    key text;
    its_turn bigint;
BEGIN
    PERFORM outbox.check_fence(fence), set_config('synchronous_commit', 'off', true);
    FOR i IN 1 .. cardinality(positions) LOOP
        DELETE FROM outbox.parked WHERE position = positions[i] AND (created_at = created[i]) IS TRUE
        RETURNING ordering_key, turn INTO key, its_turn;
        CONTINUE WHEN key IS NULL;
        UPDATE outbox.parked SET retry_at = now() WHERE position = (
            SELECT p.position FROM outbox.parked p WHERE ordering_key = key AND turn > its_turn ORDER BY turn LIMIT 1);
        IF NOT FOUND THEN
            DELETE FROM outbox.blocked_key WHERE ordering_key = key;
        END IF;
    END LOOP;
END $$;


--
-- Name: remove_sent(bigint, timestamp with time zone[], bigint[], timestamp with time zone[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.remove_sent(fence bigint, dues timestamp with time zone[], positions bigint[], created timestamp with time zone[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    PERFORM outbox.check_fence(fence), set_config('synchronous_commit', 'off', true);
    DELETE FROM outbox.message WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM outbox.message m
                WHERE m.due = sent.due AND m.position = sent.position AND m.created_at = sent.created_at)
        FROM unnest(dues, positions, created) sent (due, position, created_at)));
END $$;


--
-- Name: renew(bigint[], uuid[], interval); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.renew(ids bigint[], claims uuid[], hold interval DEFAULT '00:00:30'::interval) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    UPDATE outbox.inbox SET run_at = clock_timestamp() + hold WHERE id = ANY (ARRAY(
        SELECT (SELECT i.id FROM outbox.inbox i WHERE i.id = held.id AND (i.claim = held.claim) IS TRUE
                FOR UPDATE SKIP LOCKED)
        FROM unnest(ids, claims) held (id, claim)));
END $$;


--
-- Name: reply(text, text, bytea, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.reply(token text, outcome text DEFAULT 'ok'::text, reply bytea DEFAULT '\x6e756c6c'::bytea, content_type text DEFAULT 'application/json'::text) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $_$
DECLARE
    own outbox.barrier;
    m outbox.inbox;
BEGIN
    IF (outcome IN ('ok', 'refused')) IS NOT TRUE THEN
        PERFORM outbox.reject('outcome', 'must be ok or refused');
    END IF;
    PERFORM outbox.check_name('content_type', content_type);
    -- Waits for a handler that has yet to commit its deferral.
    INSERT INTO outbox.barrier (step, direction, state) VALUES (left(outbox.step_of(token), 255), 'do', 'none')
    ON CONFLICT (step, direction) DO UPDATE SET touched_at = now();
    SELECT * INTO own FROM outbox.barrier WHERE step = outbox.step_of(token) AND direction = outbox.direction_of(token);
    IF own.state = 'ok' THEN
        RETURN false;
    END IF;
    m := own.command;
    IF m.call IS NULL OR own.state = 'none' OR token !~ ':[0-9]{1,9}$' OR outbox.generation_of(token) > own.generation THEN
        PERFORM outbox.reject('token', 'names no command that waits for an answer: pass the reply token that its handler got');
    END IF;
    m.call := token;
    RETURN outbox.answer(m, outcome, content_type, reply);
END $_$;


--
-- Name: resource_of(anyelement); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.resource_of(a_row anyelement) RETURNS text
    LANGUAGE plpgsql STABLE
    SET "TimeZone" TO 'UTC'
    SET bytea_output TO 'hex'
    SET "IntervalStyle" TO 'iso_8601'
    SET extra_float_digits TO '1'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    a_table regclass := outbox.table_of(a_row);
    fields jsonb := to_jsonb(a_row);
BEGIN
    RETURN (pg_identify_object('pg_class'::regclass, a_table, 0)).identity
        || (SELECT jsonb_agg(fields -> key::text)::text FROM unnest(outbox.key_of(a_table)) key);
END $$;


--
-- Name: runnable(integer); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.runnable(most integer) RETURNS bigint
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM outbox.handler h, LATERAL (
            SELECT FROM outbox.inbox WHERE name = h.name AND run_at <= now() AND claim IS NULL AND NOT suspect LIMIT most) ready
        WHERE seen_at > now() - interval '15 seconds' LIMIT most) counted);
END $$;


--
-- Name: save_moves(jsonb, bytea[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.save_moves(moves jsonb, payloads bytea[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    ended uuid[];
BEGIN
    IF moves ? 'sagas' THEN
        UPDATE outbox.saga s
        SET state = m.state, step = m.step, progress = m.progress, data = coalesce(m.data, s.data), updated_at = clock_timestamp(),
            ended_at = coalesce(ended_at, CASE WHEN m.state IN ('completed', 'compensated') THEN now() END)
        FROM jsonb_to_recordset(moves -> 'sagas') m (id uuid, state text, step text, progress jsonb, data text)
        WHERE s.id = ANY (ARRAY[m.id]);
    END IF;
    IF moves ? 'lines' THEN
        INSERT INTO outbox.saga_history (saga_id, step, event, detail)
        SELECT * FROM jsonb_to_recordset(moves -> 'lines') m (saga uuid, step text, event text, detail text);
    END IF;
    IF moves ? 'closed' THEN
        UPDATE outbox.saga_call c SET deadline = NULL FROM jsonb_to_recordset(moves -> 'closed') m (saga uuid, step text)
        WHERE c.saga_id = ANY (ARRAY[m.saga]) AND (c.step = m.step) IS TRUE;
    END IF;
    IF moves ? 'sends' THEN
        PERFORM outbox.send_calls(moves -> 'sends', payloads);
    END IF;
    IF moves ?| '{waits,for_worker}' THEN
        PERFORM outbox.wait_call(saga, step, call, make_interval(secs => seconds))
        FROM jsonb_to_recordset(moves -> 'waits') m (saga uuid, step text, call text, seconds float8);
        PERFORM outbox.post_to_saga(saga::uuid, '{"news": "advance"}') FROM jsonb_array_elements_text(moves -> 'for_worker') saga;
    END IF;
    IF moves ? 'ended' THEN
        ended := ARRAY(SELECT jsonb_array_elements_text(moves -> 'ended'));
        DELETE FROM outbox.saga_call WHERE saga_id = ANY (ended);
        PERFORM outbox.release(saga_id) FROM (SELECT DISTINCT saga_id FROM outbox.lock WHERE saga_id = ANY (ended)) holders;
    END IF;
END $$;


--
-- Name: send_calls(jsonb, bytea[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.send_calls(sends jsonb, payloads bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    me text;
    my_queue text;
BEGIN
    SELECT s.name, s.queue INTO me, my_queue FROM outbox.service s;
    IF pg_column_size(payloads) > 1024 THEN
        PERFORM outbox.check_payload(p) FROM unnest(payloads) p WHERE octet_length(p) > 1024;
    END IF;
    WITH command AS MATERIALIZED (
        SELECT *, gen_random_uuid()::text AS message_id,
            CASE WHEN service <> me THEN nextval('outbox.message_position_seq') END AS place,
            headers || jsonb_build_object('outbox-first-sent', outbox.rfc3339(first_sent), 'outbox-expires', outbox.rfc3339(expires))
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
            LEFT JOIN LATERAL (SELECT * FROM outbox.saga_call c WHERE c.saga_id = s.saga AND c.step = s.step OFFSET 0) last ON true
            OFFSET 0) resolved
    ), here AS (
        INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
        SELECT moment, call, me, message_id, name, 'outbox.commands', me, content_type, all_headers,
            jsonb_build_object('correlation_id', call, 'reply_to', my_queue), payload
        FROM command WHERE place IS NULL
    ), elsewhere AS (
        INSERT INTO outbox.message (position, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
        OVERRIDING SYSTEM VALUE
        SELECT place, message_id, name, 'outbox.commands', service, content_type, all_headers,
            jsonb_build_object('correlation_id', call, 'reply_to', my_queue, 'saga_command', true), payload
        FROM command WHERE place IS NOT NULL
    )
    INSERT INTO outbox.saga_call AS c
    SELECT saga, moment + timeout, first_sent, expires, NULL, place, timeout, step, call, service, message_id, name, content_type, payload
    FROM command
    ON CONFLICT (saga_id, step) DO UPDATE
    SET (deadline, first_sent, expires_at, held_since, position, timeout, call, service, message_id, name, content_type, payload)
        = (excluded.deadline, excluded.first_sent, greatest(excluded.expires_at, CASE WHEN c.call = excluded.call THEN c.expires_at END),
           NULL, excluded.position, excluded.timeout, excluded.call, excluded.service, excluded.message_id, excluded.name,
           excluded.content_type, excluded.payload);
END $$;


--
-- Name: send_release(uuid, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.send_release(the_saga uuid, service text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    IF service IS NULL OR service = (SELECT name FROM outbox.service) THEN
        PERFORM outbox.release(the_saga);
    ELSE
        INSERT INTO outbox.message (name, exchange, routing_key, headers, payload)
        VALUES ('outbox.release', 'outbox.commands', service, jsonb_build_object('outbox-saga-id', the_saga), '');
    END IF;
END $$;


--
-- Name: send_reply(outbox.inbox, text, text, bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.send_reply(m outbox.inbox, outcome text, content_type text, body bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    headers jsonb;
    by_saga boolean;
    by_own_saga boolean;
BEGIN
    SELECT m.call LIKE 'saga:%' AND m.sender <> '', m.call LIKE 'saga:%' AND m.sender = name,
        jsonb_strip_nulls(jsonb_build_object('outbox-outcome', outcome,
            'traceparent', m.headers -> 'traceparent', 'tracestate', m.headers -> 'tracestate',
            'outbox-locks', (SELECT true FROM outbox.lock WHERE saga_id = split_part(m.call, ':', 2)::uuid LIMIT 1)))
    INTO by_saga, by_own_saga, headers FROM outbox.service WHERE outbox.direction_of(m.call) <> 'undo-again';
    IF by_own_saga THEN
        PERFORM outbox.tell_saga(m.call, outcome, content_type, coalesce(body, ''), headers);
    ELSIF FOUND THEN
        -- A plain client's reply queue may be gone by now, and that is no fault of ours.
        INSERT INTO outbox.message (mandatory, name, exchange, routing_key, content_type, headers, properties, payload)
        VALUES (by_saga, 'outbox.reply', CASE WHEN by_saga THEN 'outbox.commands' ELSE '' END,
            CASE WHEN by_saga THEN m.sender ELSE m.properties ->> 'reply_to' END, content_type, headers,
            jsonb_strip_nulls(jsonb_build_object('correlation_id', m.properties -> 'correlation_id')), coalesce(body, ''));
    END IF;
END $$;


--
-- Name: sent_late(text[], double precision[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.sent_late(calls text[], seconds double precision[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


--
-- Name: signal(text, text, text, bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.signal(saga text, key text, name text, payload bytea) RETURNS text
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $_$
DECLARE
    s outbox.saga;
    step text;
BEGIN
    SELECT * INTO s FROM outbox.saga found WHERE found.name = signal.saga AND found.key = signal.key FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 'no such saga';
    END IF;
    SELECT jsonb_path_query_first(definition, '$.steps[*] ? (@.action.signal == $name).name', jsonb_build_object('name', signal.name)) #>> '{}'
    INTO step FROM outbox.plan p WHERE p.name = s.name AND p.version = s.version;
    IF step IS NULL THEN
        RETURN 'no such step';
    ELSIF s.progress ? 'undoing' THEN
        RETURN 'turned back';
    END IF;
    PERFORM outbox.check_payload(payload), outbox.tell_saga(format('saga:%s:%s:do:0', s.id, step), 'ok', NULL, payload);
    RETURN 'ok';
END $_$;


--
-- Name: snapshot_for(bigint); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.snapshot_for(held bigint) RETURNS text
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM outbox.lease WHERE fence = held) THEN
        PERFORM outbox.check_fence(held);
    END IF;
    RETURN pg_current_snapshot();
END $$;


--
-- Name: start_saga(uuid, text, integer, text, text, text, text, jsonb, text, jsonb, jsonb, bytea[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.start_saga(the_saga uuid, plan_name text, plan_version integer, plan_shape text, plan text, the_key text, first_step text, first_progress jsonb, first_data text, its_trace jsonb, moves jsonb, payloads bytea[]) RETURNS text
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    stored text;
    existing text;
BEGIN
    LOOP
        SELECT shape INTO stored FROM outbox.plan WHERE name = plan_name AND version = plan_version;
        EXIT WHEN FOUND;
        INSERT INTO outbox.plan VALUES (plan_name, plan_version, plan_shape, plan::jsonb) ON CONFLICT DO NOTHING;
    END LOOP;
    IF stored <> plan_shape THEN
        RETURN '"other_shape"';
    END IF;
    LOOP
        INSERT INTO outbox.saga (id, name, key, version, state, step, progress, input, data, trace)
        VALUES (the_saga, plan_name, the_key, plan_version, 'running', first_step, first_progress, first_data, first_data, its_trace)
        ON CONFLICT (name, key) DO NOTHING;
        EXIT WHEN FOUND;
        SELECT json_build_object('exists', json_build_object('id', id, 'input', input)) INTO existing
        FROM outbox.find_saga(plan_name, the_key);
        IF FOUND THEN
            RETURN existing;
        END IF;
    END LOOP;
    PERFORM outbox.save_moves(moves, payloads);
    RETURN NULL;
END $$;


--
-- Name: step_of(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.step_of(call text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN ((split_part(call, ':'::text, 2) || ':'::text) || split_part(call, ':'::text, 3));


--
-- Name: store(bigint, text[], text[], text[], text[], text[], text[], jsonb[], jsonb[], bytea[], text[]); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.store(fence bigint, senders text[], message_ids text[], names text[], exchanges text[], routing_keys text[], content_types text[], all_headers jsonb[], all_properties jsonb[], payloads bytea[], deaths text[]) RETURNS void
    LANGUAGE plpgsql
    SET lock_timeout TO '500ms'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    PERFORM outbox.check_fence(fence);
    -- The broker forgets these once this commits.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    PERFORM outbox.receive_all(ARRAY(
        SELECT (sender, id, name, exchange, routing_key, headers ->> 'outbox-ordering-key', type, headers, properties, payload)::outbox.delivery
        FROM unnest(senders, message_ids, names, exchanges, routing_keys, content_types, all_headers, all_properties, payloads, deaths)
            d (sender, id, name, exchange, routing_key, type, headers, properties, payload, death)
        WHERE death IS NULL));
    IF array_remove(deaths, NULL) <> '{}' THEN
        PERFORM outbox.take_back(queue, death, id, name, type, headers, properties, payload)
        FROM unnest(routing_keys, deaths, message_ids, names, content_types, all_headers, all_properties, payloads)
            d (queue, death, id, name, type, headers, properties, payload)
        WHERE death IS NOT NULL;
    END IF;
END $$;


--
-- Name: subscribe(text, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.subscribe(exchange text DEFAULT 'outbox.events'::text, pattern text DEFAULT NULL::text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    PERFORM outbox.check_name('exchange', exchange), outbox.check_name('pattern', pattern);
    IF exchange = '' THEN
        PERFORM outbox.reject('exchange', 'is empty, and the default exchange takes no bindings: name another');
    END IF;
    INSERT INTO outbox.subscription AS s VALUES (exchange, pattern)
    ON CONFLICT ON CONSTRAINT subscription_pkey DO UPDATE SET wanted = true WHERE NOT s.wanted;
END $$;


--
-- Name: table_of(anyelement); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.table_of(a_row anyelement) RETURNS regclass
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN (SELECT coalesce(pg_partition_root(typrelid), typrelid::regclass) FROM pg_type WHERE oid = pg_typeof(a_row));
END $$;


--
-- Name: take_back(text, text, text, text, text, jsonb, jsonb, bytea); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.take_back(queue text, reason text, message_id text, name text, content_type text, headers jsonb, properties jsonb, payload bytea) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $_$
DECLARE
    tries integer := coalesce(substring(headers ->> 'outbox-attempt' FROM '^[0-9]{1,9}$')::integer, 0) + 1;
    again boolean := reason = 'rejected' AND tries < (SELECT max_attempts FROM outbox.service);
    m outbox.message;
    p outbox.parked;
BEGIN
    INSERT INTO outbox.message (due, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
    VALUES (clock_timestamp() + outbox.backoff(tries), coalesce(message_id, gen_random_uuid()::text), name, '', queue,
        content_type, headers || jsonb_build_object('outbox-attempt', tries), properties, payload)
    RETURNING * INTO m;
    IF NOT again THEN
        DELETE FROM outbox.message WHERE due = m.due AND position = m.position;
        -- A replay starts counting afresh.
        m.headers := m.headers || '{"outbox-attempt": 0}';
        INSERT INTO outbox.parked
        SELECT m.*, nextval('outbox.parked_turn'), tries, format('the queue %s gave it up: %s', queue, reason)
        RETURNING * INTO p;
        PERFORM outbox.bury_parked(p, reason);
    END IF;
END $_$;


--
-- Name: take_deadline(uuid, text, timestamp with time zone); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.take_deadline(the_saga uuid, step_name text, until timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    PERFORM FROM outbox.saga WHERE id = the_saga FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE outbox.saga_call c SET deadline = NULL
        WHERE saga_id = the_saga AND step = step_name AND (deadline <= until AND NOT outbox.is_held(c)) IS TRUE;
    END IF;
    RETURN FOUND;
END $$;


--
-- Name: take_lock(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.take_lock(resource text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    me uuid := outbox.acting(2);
    job outbox.inbox := (SELECT i FROM outbox.inbox i WHERE id = outbox.acting(6)::bigint);
    own outbox.saga := (SELECT s FROM outbox.saga s WHERE id = me);
    holder outbox.lock;
    ahead outbox.inbox;
BEGIN
    IF me IS NULL THEN
        PERFORM outbox.reject('a lock', 'belongs to a saga: take it in a step''s handler, or in the writes of start_with');
    ELSIF (octet_length(resource) BETWEEN 1 AND 2000) IS NOT TRUE THEN
        PERFORM outbox.reject('resource', 'must have 1 to 2000 bytes');
    ELSIF own.state IN ('completed', 'compensated') THEN
        RETURN;
    END IF;
    LOOP
        INSERT INTO outbox.lock (saga_id, saga_name, resource)
        VALUES (me, coalesce(own.name, job.headers ->> 'outbox-saga', ''), resource) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        SELECT * INTO holder FROM outbox.lock l WHERE l.resource = take_lock.resource;
        IF holder.saga_id = me THEN
            RETURN;
        ELSIF FOUND THEN
            PERFORM outbox.raise_locked(resource, holder.saga_name, holder.saga_id);
        END IF;
    END LOOP;
    ahead := outbox.first_in_line(resource);
    IF split_part(ahead.call, ':', 2) <> me::text AND ahead.waiting_since < coalesce(job.waiting_since, 'infinity') THEN
        PERFORM outbox.raise_locked(resource, coalesce(ahead.headers ->> 'outbox-saga', ''), split_part(ahead.call, ':', 2)::uuid);
    END IF;
END $$;


--
-- Name: tell_saga(text, text, text, bytea, jsonb); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.tell_saga(call text, outcome text, content_type text, body bytea, headers jsonb DEFAULT NULL::jsonb) RETURNS boolean
    LANGUAGE sql
    RETURN outbox.post_to_saga((split_part(call, ':'::text, 2))::uuid, outbox.news_of_reply(call, outcome, headers), content_type, outbox.body_of_reply(outcome, body));


--
-- Name: troubles(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.troubles() RETURNS TABLE(reason text, name text)
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    waiting record := outbox.waiting_since();
    long_ago timestamptz := now() - (SELECT alert_age FROM outbox.service);
BEGIN
    RETURN QUERY SELECT troubled, '' FROM (VALUES
        ('broker_unreachable', (SELECT broker_lost_at < now() - interval '10 seconds' FROM outbox.lease WHERE expires_at > now())),
        ('old_outbox', waiting.pending < long_ago),
        ('old_inbox', waiting.inbox < long_ago),
        ('dead_letters', EXISTS (SELECT FROM outbox.dead_letter WHERE saga_id IS NULL)),
        ('stuck_sagas', (SELECT true FROM outbox.saga WHERE state = 'stuck' ORDER BY created_at LIMIT 1)),
        ('webhook_failing', (SELECT webhook_is_failing FROM outbox.service)),
        ('old_lock', (SELECT min(since) FROM outbox.lock) < now() - interval '15 minutes')
    ) checks (troubled, present) WHERE present
    UNION ALL SELECT 'unserved_plan', * FROM outbox.unserved_plans();
END $$;


--
-- Name: unpark_saga(uuid, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.unpark_saga(the_saga uuid, new_state text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    UPDATE outbox.saga SET state = new_state WHERE id = the_saga;
    DELETE FROM outbox.dead_letter WHERE saga_id = the_saga;
    UPDATE outbox.inbox SET dead = false, attempts = 0, error = NULL, run_at = now() WHERE saga_id = the_saga AND dead;
END $$;


--
-- Name: unserved_plans(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.unserved_plans() RETURNS SETOF text
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN QUERY SELECT format('%s version %s', p.name, p.version) FROM outbox.plan p
    WHERE coalesce((SELECT seen_at FROM outbox.handler WHERE name = outbox.plan_inbox(p.name, p.version)), p.created_at)
            < now() - interval '30 seconds'
      AND (SELECT true FROM outbox.saga s WHERE s.name = p.name AND s.version = p.version
           AND state NOT IN ('completed', 'compensated') ORDER BY s.name, s.version LIMIT 1);
END $$;


--
-- Name: unsubscribe(text, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.unsubscribe(exchange text DEFAULT 'outbox.events'::text, pattern text DEFAULT NULL::text) RETURNS void
    LANGUAGE sql
    AS $$
    SELECT outbox.check_name('pattern', pattern);
    UPDATE outbox.subscription s SET wanted = false
    WHERE (s.exchange, s.pattern) = (unsubscribe.exchange, unsubscribe.pattern);
$$;


--
-- Name: verdict(outbox.barrier, outbox.barrier, integer, boolean, boolean, boolean); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.verdict(first outbox.barrier, own outbox.barrier, generation integer, attempt_is_live boolean, expired boolean, released boolean) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((own).state = 'ok'::text) THEN 'repeat'::text WHEN (generation < (own).generation) THEN 'ignore'::text WHEN (((own).state = 'refused'::text) AND (generation = (own).generation)) THEN 'repeat'::text WHEN (((own).direction = 'do'::text) AND (first).undone) THEN 'undone'::text WHEN (((own).direction <> 'undo-again'::text) AND released) THEN 'released'::text WHEN ((first).state = 'unknown'::text) THEN 'pruned'::text WHEN ((own).state = 'deferred'::text) THEN 'ignore'::text WHEN attempt_is_live THEN 'wait'::text WHEN (((own).direction <> 'do'::text) AND ((first).state = ANY (ARRAY['none'::text, 'refused'::text]))) THEN 'nothing to undo'::text WHEN expired THEN 'expired'::text ELSE 'run'::text END;


--
-- Name: wait_call(uuid, text, text, interval); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.wait_call(the_saga uuid, step_name text, new_call text, wait interval) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


--
-- Name: wait_for_lock(bigint, uuid, text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.wait_for_lock(id bigint, claim uuid, resource text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $_$
DECLARE
    m outbox.inbox := outbox.own(id, claim);
    moment timestamptz := clock_timestamp();
    -- With jitter, only one side of a deadlock gives up.
    until timestamptz := coalesce(m.wait_until, moment + (1 - random() / 2) * interval '1 millisecond'
        * coalesce(substring(m.headers ->> 'outbox-lock-wait' FROM '^[0-9]{1,12}$')::bigint, 10000));
    reason text := 'it waited too long for a lock';
BEGIN
    IF m.call IS NULL OR m.call NOT LIKE 'saga:%' OR outbox.direction_of(m.call) = 'undo-again' THEN
        PERFORM outbox.postpone(id, claim, '1 second');
    ELSIF moment < until THEN
        -- A release wakes it. It also looks now and then, in case that came just before this commit.
        UPDATE outbox.inbox i SET claim = NULL, suspect = false, waits_for = resource, wait_until = until,
            waiting_since = coalesce(waiting_since, moment), run_at = least(until, moment + '500 milliseconds')
        WHERE i.id = m.id;
        PERFORM outbox.wake(resource), outbox.wake(nullif(m.waits_for, resource));
    ELSIF m.headers -> 'outbox-refusable' = 'true' AND (outbox.lock_barrier(m))[2].state NOT IN ('open', 'deferred') THEN
        PERFORM outbox.refuse(id, claim, reason);
    ELSE
        PERFORM outbox.fail(id, claim, reason, max_attempts => 1);
    END IF;
END $_$;


--
-- Name: waiting_since(); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.waiting_since(OUT pending timestamp with time zone, OUT inbox timestamp with time zone) RETURNS record
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    pending := least(
        (SELECT created_at FROM outbox.message WHERE due = '-infinity' ORDER BY due, position LIMIT 1),
        (SELECT due FROM outbox.message WHERE due > '-infinity' AND due <= now() ORDER BY due, position LIMIT 1),
        (SELECT retry_at FROM outbox.parked WHERE retry_at <= now() ORDER BY retry_at LIMIT 1));
    inbox := (SELECT min(since) FROM outbox.ready_names() WHERE since <= now());
END $$;


--
-- Name: wake(text); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.wake(resource text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    first bigint := (outbox.first_in_line(resource)).id;
BEGIN
    IF first IS NOT NULL AND NOT EXISTS (SELECT FROM outbox.lock l WHERE l.resource = wake.resource) THEN
        UPDATE outbox.inbox SET run_at = clock_timestamp()
        WHERE id = (SELECT id FROM outbox.inbox WHERE id = first AND (claim IS NULL) IS TRUE FOR UPDATE SKIP LOCKED);
    END IF;
END $$;


--
-- Name: weight(bytea, jsonb); Type: FUNCTION; Schema: outbox; Owner: -
--

CREATE FUNCTION outbox.weight(payload bytea, headers jsonb) RETURNS integer
    LANGUAGE sql STABLE
    RETURN (octet_length(payload) + CASE WHEN (headers IS NULL) THEN 0 ELSE (8 * octet_length((headers)::text)) END);


--
-- Name: alert; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.alert (
    id bigint NOT NULL,
    reason text NOT NULL,
    name text NOT NULL,
    saga_id uuid,
    logged boolean DEFAULT false NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: alert_id_seq; Type: SEQUENCE; Schema: outbox; Owner: -
--

ALTER TABLE outbox.alert ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.alert_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: audit; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.audit (
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    command bigint NOT NULL,
    who text NOT NULL,
    role text DEFAULT SESSION_USER NOT NULL,
    action text NOT NULL,
    targets text[] NOT NULL,
    why text
);


--
-- Name: blocked_key; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.blocked_key (
    ordering_key text NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: dead_letter; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.dead_letter (
    id bigint NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    announce_at timestamp with time zone DEFAULT now(),
    place bigint,
    saga_id uuid,
    attempts integer NOT NULL,
    origin text NOT NULL,
    reason text NOT NULL,
    error text NOT NULL,
    gist text GENERATED ALWAYS AS (regexp_replace("left"(error, 200), '[0-9a-f]{8}-[0-9a-f-]{27}|[0-9]+'::text, '#'::text, 'g'::text)) STORED,
    sender text,
    message_id text NOT NULL,
    name text NOT NULL,
    exchange text NOT NULL,
    routing_key text NOT NULL,
    ordering_key text,
    content_type text,
    headers jsonb,
    properties jsonb,
    payload bytea NOT NULL,
    CONSTRAINT dead_letter_origin_check CHECK ((origin = ANY (ARRAY['outbox'::text, 'inbox'::text, 'saga'::text])))
)
WITH (autovacuum_vacuum_scale_factor='0.02');


--
-- Name: dead_letter_id_seq; Type: SEQUENCE; Schema: outbox; Owner: -
--

ALTER TABLE outbox.dead_letter ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.dead_letter_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handler; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.handler (
    name text NOT NULL COLLATE pg_catalog."C",
    since timestamp with time zone DEFAULT now() NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: inbox_id_seq; Type: SEQUENCE; Schema: outbox; Owner: -
--

ALTER TABLE outbox.inbox ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.inbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: lease; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.lease (
    fence bigint NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    steady_since timestamp with time zone NOT NULL,
    broker_lost_at timestamp with time zone,
    broker_error text
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='500');


--
-- Name: message; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.message (
    due timestamp with time zone DEFAULT '-infinity'::timestamp with time zone NOT NULL,
    "position" bigint NOT NULL,
    xact xid8 DEFAULT pg_current_xact_id() NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    mandatory boolean DEFAULT true NOT NULL,
    message_id text DEFAULT gen_random_uuid() NOT NULL,
    name text,
    exchange text NOT NULL,
    routing_key text NOT NULL,
    ordering_key text,
    content_type text,
    headers jsonb,
    properties jsonb,
    payload bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: message_position_seq; Type: SEQUENCE; Schema: outbox; Owner: -
--

ALTER TABLE outbox.message ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.message_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: migration; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.migration (
    version integer NOT NULL,
    serves integer,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: parked_turn; Type: SEQUENCE; Schema: outbox; Owner: -
--

CREATE SEQUENCE outbox.parked_turn
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


--
-- Name: parked_turn; Type: SEQUENCE OWNED BY; Schema: outbox; Owner: -
--

ALTER SEQUENCE outbox.parked_turn OWNED BY outbox.parked.turn;


--
-- Name: plan; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.plan (
    name text NOT NULL,
    version integer NOT NULL,
    shape text NOT NULL,
    definition jsonb NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: released; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.released (
    saga_id uuid NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.02');


--
-- Name: saga_history; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.saga_history (
    saga_id uuid NOT NULL,
    line bigint NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    step text,
    event text NOT NULL,
    detail text
)
WITH (autovacuum_vacuum_scale_factor='0.02');


--
-- Name: saga_history_line_seq; Type: SEQUENCE; Schema: outbox; Owner: -
--

ALTER TABLE outbox.saga_history ALTER COLUMN line ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.saga_history_line_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: seen; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.seen (
    seen_at timestamp with time zone DEFAULT now() NOT NULL,
    sender text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0.02');


--
-- Name: service; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.service (
    singleton boolean DEFAULT true NOT NULL,
    name text NOT NULL,
    queue text NOT NULL,
    max_attempts integer DEFAULT 10 NOT NULL,
    retry_base interval DEFAULT '00:00:01'::interval NOT NULL,
    max_payload integer DEFAULT 16777216 NOT NULL,
    alert_age interval DEFAULT '00:05:00'::interval NOT NULL,
    webhook_is_failing boolean DEFAULT false NOT NULL,
    barrier_horizon timestamp with time zone DEFAULT '-infinity'::timestamp with time zone NOT NULL,
    CONSTRAINT service_singleton_check CHECK (singleton)
);


--
-- Name: subscription; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.subscription (
    exchange text NOT NULL,
    pattern text NOT NULL,
    wanted boolean DEFAULT true NOT NULL
);


--
-- Name: trouble; Type: TABLE; Schema: outbox; Owner: -
--

CREATE TABLE outbox.trouble (
    reason text NOT NULL,
    name text NOT NULL
);


--
-- Name: ticks; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.ticks (
    seq bigint NOT NULL,
    n bigint
);


--
-- Name: ticks_seq_seq; Type: SEQUENCE; Schema: public; Owner: -
--

CREATE SEQUENCE public.ticks_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


--
-- Name: ticks_seq_seq; Type: SEQUENCE OWNED BY; Schema: public; Owner: -
--

ALTER SEQUENCE public.ticks_seq_seq OWNED BY public.ticks.seq;


--
-- Name: ticks seq; Type: DEFAULT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.ticks ALTER COLUMN seq SET DEFAULT nextval('public.ticks_seq_seq'::regclass);


--
-- Data for Name: alert; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.alert OVERRIDING SYSTEM VALUE VALUES (1, 'unroutable', 'lost', NULL, false);
INSERT INTO outbox.alert OVERRIDING SYSTEM VALUE VALUES (2, 'handler_failed', 'tick', NULL, false);
INSERT INTO outbox.alert OVERRIDING SYSTEM VALUE VALUES (3, 'saga_stuck', 'purchase', '01a2d59c-29db-7311-b9b8-2a4f9297b39f', false);


--
-- Data for Name: audit; Type: TABLE DATA; Schema: outbox; Owner: -
--



--
-- Data for Name: barrier; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.barrier VALUES ('2027-01-02 08:55:11.021199+00', NULL, 0, false, '01a2d59c-29a4-7594-ac66-f6b5d7f154c7:serve', 'do', 'ok', 'application/json', '\x3432', NULL);


--
-- Data for Name: blocked_key; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.blocked_key VALUES ('k');


--
-- Data for Name: dead_letter; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.dead_letter OVERRIDING SYSTEM VALUE VALUES (1, '2027-01-02 08:55:11.042931+00', '2027-01-02 08:55:11.041533+00', 2, NULL, 1, 'outbox', 'unroutable', 'no queue is bound to the exchange "" for "lost": bind one, or send with mandatory off', DEFAULT, NULL, '1aebddae-5a8e-458e-b5d6-80b859d8dd99', 'lost', '', 'lost', 'k', 'text/plain', NULL, NULL, '\x6669727374');
INSERT INTO outbox.dead_letter OVERRIDING SYSTEM VALUE VALUES (2, '2027-01-02 08:55:11.053969+00', '2027-01-02 08:55:11.052596+00', 3, NULL, 1, 'inbox', 'handler_failed', 'new row for relation "ticks" violates check constraint "lucky"', DEFAULT, 'other', '13', 'tick', 'outbox.events', 'tick', 'b', 'application/json', '{"outbox-ordering-key": "b"}', '{"app_id": "other", "timestamp": 1798880111}', '\x3133');
INSERT INTO outbox.dead_letter OVERRIDING SYSTEM VALUE VALUES (3, '2027-01-02 08:55:11.298849+00', '2027-01-02 08:55:11.296513+00', NULL, '01a2d59c-29db-7311-b9b8-2a4f9297b39f', 1, 'saga', 'saga_stuck', 'the step pay of purchase ran out of retries: the bank is closed', DEFAULT, NULL, 'a81b46d7-42a2-484d-9e8a-758514b4a047', 'pay', 'outbox.commands', 'billing', NULL, 'application/json', '{"outbox-step": "pay", "outbox-saga-id": "01a2d59c-29db-7311-b9b8-2a4f9297b39f"}', '{"correlation_id": "saga:01a2d59c-29db-7311-b9b8-2a4f9297b39f:pay:do:0"}', '\x323030');


--
-- Data for Name: handler; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.handler VALUES ('outbox.saga:purchase:1', '2027-01-02 08:55:10.860104+00', '2027-01-02 08:55:10.860104+00');
INSERT INTO outbox.handler VALUES ('serve', '2027-01-02 08:55:10.860104+00', '2027-01-02 08:55:10.860104+00');
INSERT INTO outbox.handler VALUES ('tick', '2027-01-02 08:55:10.860104+00', '2027-01-02 08:55:10.860104+00');


--
-- Data for Name: inbox; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.inbox OVERRIDING SYSTEM VALUE VALUES (4, '2027-01-02 08:55:11.051315+00', NULL, NULL, NULL, NULL, 0, false, false, NULL, NULL, NULL, NULL, NULL, NULL, 'other', '14', 'tick', 'outbox.events', 'tick', 'b', 'application/json', '{"outbox-ordering-key": "b"}', '{"app_id": "other", "timestamp": 1798880111}', '\x3134');
INSERT INTO outbox.inbox OVERRIDING SYSTEM VALUE VALUES (3, '2027-01-02 08:55:11.049781+00', NULL, 4, NULL, '2027-01-02 08:55:11.050447+00', 1, false, true, NULL, NULL, 'new row for relation "ticks" violates check constraint "lucky"', NULL, NULL, NULL, 'other', '13', 'tick', 'outbox.events', 'tick', 'b', 'application/json', '{"outbox-ordering-key": "b"}', '{"app_id": "other", "timestamp": 1798880111}', '\x');


--
-- Data for Name: lease; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.lease VALUES (1798880110882557, '2027-01-02 08:55:11.501263+00', '2027-01-02 08:55:10.882744+00', NULL, NULL);


--
-- Data for Name: lock; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.lock VALUES ('2027-01-02 08:55:11.068245+00', '01a2d59c-29db-7311-b9b8-2a4f9297b39f', 'purchase', 'stuck');
INSERT INTO outbox.lock VALUES ('2027-01-02 08:55:11.072822+00', '01a2d59c-29e0-7775-840b-13ba1bb210e6', 'purchase', 'running');


--
-- Data for Name: message; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.message OVERRIDING SYSTEM VALUE VALUES ('-infinity', 7, '785', '2027-01-02 08:55:11.580186+00', true, 'p-1', NULL, '', 'pending', NULL, 'text/plain', '{"tenant": "acme"}', NULL, '\x6e6f77');
INSERT INTO outbox.message OVERRIDING SYSTEM VALUE VALUES ('2100-01-01 00:00:00+00', 8, '786', '2027-01-02 08:55:11.58073+00', true, '3f1ef778-dfc0-4c16-9f84-72b256395f77', NULL, '', 'pending', NULL, 'text/plain', NULL, NULL, '\x6c61746572');


--
-- Data for Name: migration; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.migration VALUES (1, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (2, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (3, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (4, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (5, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (6, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (7, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (8, NULL, '2027-01-02 08:55:10.668263+00');
INSERT INTO outbox.migration VALUES (9, NULL, '2027-01-02 08:55:10.668263+00');


--
-- Data for Name: parked; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.parked VALUES ('-infinity', 3, '750', '2027-01-02 08:55:11.038001+00', true, '655f4b31-bfc2-4da8-963c-9ce7404b9dfe', NULL, '', 'lost', 'k', 'text/plain', NULL, NULL, '\x7365636f6e64', 2, 0, NULL, NULL, 'pending');
INSERT INTO outbox.parked VALUES ('-infinity', 2, '749', '2027-01-02 08:55:11.037318+00', true, '1aebddae-5a8e-458e-b5d6-80b859d8dd99', NULL, '', 'lost', 'k', 'text/plain', NULL, NULL, '\x', 1, 1, 'no queue is bound to the exchange "" for "lost": bind one, or send with mandatory off', NULL, 'dead');


--
-- Data for Name: plan; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.plan VALUES ('purchase', 1, '[["pay",0,"pivot",{"command":"pay"},false]]', '{"name": "purchase", "steps": [{"kind": "pivot", "name": "pay", "stage": 0, "action": {"command": "pay"}, "backoff": null, "retries": 0, "timeout": {"secs": 1576800000, "nanos": 0}, "has_undo": false, "lock_wait": null, "reads_reply": true}], "version": 1, "deadline": null}', '2027-01-02 08:55:10.854667+00');


--
-- Data for Name: released; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.released VALUES ('01a2d59c-29d0-7076-b926-f23a022d4899', '2027-01-02 08:55:11.081209+00');


--
-- Data for Name: saga; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.saga VALUES ('01a2d59c-29e0-7775-840b-13ba1bb210e6', '2027-01-02 08:55:11.072475+00', '2027-01-02 08:55:11.072475+00', NULL, 1, 'purchase', 'running', 'running', 'pay', '{"ended": false, "steps": [{"open": {"undo": false, "error": null, "sends": 1, "stuck": null, "generation": 0, "unanswered": false}}]}', '300', '300', '{}');
INSERT INTO outbox.saga VALUES ('01a2d59c-29d0-7076-b926-f23a022d4899', '2027-01-02 08:55:11.057713+00', '2027-01-02 08:55:11.083456+00', '2027-01-02 08:55:11.081209+00', 1, 'purchase', 'ended', 'completed', NULL, '{"ended": true, "steps": ["done"]}', '100', '101', '{}');
INSERT INTO outbox.saga VALUES ('01a2d59c-29db-7311-b9b8-2a4f9297b39f', '2027-01-02 08:55:11.067824+00', '2027-01-02 08:55:11.29845+00', NULL, 1, 'purchase', 'stuck', 'stuck', 'pay', '{"ended": false, "steps": [{"open": {"undo": false, "error": "the bank is closed", "sends": 1, "stuck": "out_of_retries", "generation": 0, "unanswered": false}}]}', '200', '200', '{}');


--
-- Data for Name: saga_call; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.saga_call VALUES ('01a2d59c-29e0-7775-840b-13ba1bb210e6', '2076-12-20 08:55:11.072518+00', '2027-01-02 08:55:11.072518+00', '2076-12-20 08:55:11.072518+00', NULL, 6, '438000:00:00', 'pay', 'saga:01a2d59c-29e0-7775-840b-13ba1bb210e6:pay:do:0', 'billing', '5463b6a2-249c-4a14-bd60-a201f3026025', 'pay', 'application/json', '\x333030');
INSERT INTO outbox.saga_call VALUES ('01a2d59c-29db-7311-b9b8-2a4f9297b39f', NULL, '2027-01-02 08:55:11.067887+00', '2076-12-20 08:55:11.067887+00', NULL, 5, NULL, 'pay', 'saga:01a2d59c-29db-7311-b9b8-2a4f9297b39f:pay:do:0', 'billing', 'a81b46d7-42a2-484d-9e8a-758514b4a047', 'pay', 'application/json', '\x323030');


--
-- Data for Name: saga_history; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29d0-7076-b926-f23a022d4899', 1, '2027-01-02 08:55:11.058381+00', 'pay', 'began', NULL);
INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29db-7311-b9b8-2a4f9297b39f', 2, '2027-01-02 08:55:11.067875+00', 'pay', 'began', NULL);
INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29e0-7775-840b-13ba1bb210e6', 3, '2027-01-02 08:55:11.07251+00', 'pay', 'began', NULL);
INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29d0-7076-b926-f23a022d4899', 4, '2027-01-02 08:55:11.08368+00', 'pay', 'ok', NULL);
INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29d0-7076-b926-f23a022d4899', 5, '2027-01-02 08:55:11.083708+00', NULL, 'completed', NULL);
INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29db-7311-b9b8-2a4f9297b39f', 6, '2027-01-02 08:55:11.087852+00', 'pay', 'failed', 'the bank is closed');
INSERT INTO outbox.saga_history OVERRIDING SYSTEM VALUE VALUES ('01a2d59c-29db-7311-b9b8-2a4f9297b39f', 7, '2027-01-02 08:55:11.299092+00', 'pay', 'stuck', 'the step pay of purchase ran out of retries: the bank is closed');


--
-- Data for Name: seen; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.seen VALUES ('2027-01-02 08:55:10.99231+00', 'other', '1');
INSERT INTO outbox.seen VALUES ('2027-01-02 08:55:11.019042+00', 'other', '1bd997f6-4c7f-4efc-a6a1-296d365c6d4f');
INSERT INTO outbox.seen VALUES ('2027-01-02 08:55:11.049448+00', 'other', '13');
INSERT INTO outbox.seen VALUES ('2027-01-02 08:55:11.051014+00', 'other', '14');


--
-- Data for Name: service; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.service VALUES (true, 'orders', 'outbox.orders', 1, '00:00:00.02', 16777216, '00:05:00', false, '-infinity');


--
-- Data for Name: subscription; Type: TABLE DATA; Schema: outbox; Owner: -
--

INSERT INTO outbox.subscription VALUES ('outbox.events', 'tick', true);


--
-- Data for Name: trouble; Type: TABLE DATA; Schema: outbox; Owner: -
--



--
-- Data for Name: ticks; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.ticks VALUES (1, 1);
INSERT INTO public.ticks VALUES (2, 100);


--
-- Name: alert_id_seq; Type: SEQUENCE SET; Schema: outbox; Owner: -
--

SELECT pg_catalog.setval('outbox.alert_id_seq', 3, true);


--
-- Name: dead_letter_id_seq; Type: SEQUENCE SET; Schema: outbox; Owner: -
--

SELECT pg_catalog.setval('outbox.dead_letter_id_seq', 3, true);


--
-- Name: inbox_id_seq; Type: SEQUENCE SET; Schema: outbox; Owner: -
--

SELECT pg_catalog.setval('outbox.inbox_id_seq', 6, true);


--
-- Name: message_position_seq; Type: SEQUENCE SET; Schema: outbox; Owner: -
--

SELECT pg_catalog.setval('outbox.message_position_seq', 8, true);


--
-- Name: parked_turn; Type: SEQUENCE SET; Schema: outbox; Owner: -
--

SELECT pg_catalog.setval('outbox.parked_turn', 2, true);


--
-- Name: saga_history_line_seq; Type: SEQUENCE SET; Schema: outbox; Owner: -
--

SELECT pg_catalog.setval('outbox.saga_history_line_seq', 7, true);


--
-- Name: ticks_seq_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.ticks_seq_seq', 3, true);


--
-- Name: alert alert_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.alert
    ADD CONSTRAINT alert_pkey PRIMARY KEY (id);


--
-- Name: barrier barrier_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.barrier
    ADD CONSTRAINT barrier_pkey PRIMARY KEY (step, direction);


--
-- Name: blocked_key blocked_key_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.blocked_key
    ADD CONSTRAINT blocked_key_pkey PRIMARY KEY (ordering_key);


--
-- Name: dead_letter dead_letter_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.dead_letter
    ADD CONSTRAINT dead_letter_pkey PRIMARY KEY (id);


--
-- Name: handler handler_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.handler
    ADD CONSTRAINT handler_pkey PRIMARY KEY (name);


--
-- Name: inbox inbox_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (id);


--
-- Name: lease lease_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.lease
    ADD CONSTRAINT lease_pkey PRIMARY KEY (fence);


--
-- Name: lock lock_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.lock
    ADD CONSTRAINT lock_pkey PRIMARY KEY (resource);


--
-- Name: message message_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.message
    ADD CONSTRAINT message_pkey PRIMARY KEY (due, "position");


--
-- Name: migration migration_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.migration
    ADD CONSTRAINT migration_pkey PRIMARY KEY (version);


--
-- Name: parked parked_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.parked
    ADD CONSTRAINT parked_pkey PRIMARY KEY ("position");


--
-- Name: plan plan_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.plan
    ADD CONSTRAINT plan_pkey PRIMARY KEY (name, version);


--
-- Name: released released_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.released
    ADD CONSTRAINT released_pkey PRIMARY KEY (saga_id);


--
-- Name: saga_call saga_call_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.saga_call
    ADD CONSTRAINT saga_call_pkey PRIMARY KEY (saga_id, step);


--
-- Name: saga_history saga_history_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.saga_history
    ADD CONSTRAINT saga_history_pkey PRIMARY KEY (saga_id, line);


--
-- Name: saga saga_name_key_key; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.saga
    ADD CONSTRAINT saga_name_key_key UNIQUE (name, key);


--
-- Name: saga saga_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.saga
    ADD CONSTRAINT saga_pkey PRIMARY KEY (id);


--
-- Name: seen seen_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.seen
    ADD CONSTRAINT seen_pkey PRIMARY KEY (sender, message_id);


--
-- Name: service service_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.service
    ADD CONSTRAINT service_pkey PRIMARY KEY (singleton);


--
-- Name: subscription subscription_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.subscription
    ADD CONSTRAINT subscription_pkey PRIMARY KEY (exchange, pattern);


--
-- Name: trouble trouble_pkey; Type: CONSTRAINT; Schema: outbox; Owner: -
--

ALTER TABLE ONLY outbox.trouble
    ADD CONSTRAINT trouble_pkey PRIMARY KEY (reason, name);


--
-- Name: alert_unlogged; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX alert_unlogged ON outbox.alert USING btree (id) WHERE (NOT logged);


--
-- Name: audit_age; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX audit_age ON outbox.audit USING btree (at);


--
-- Name: barrier_age; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX barrier_age ON outbox.barrier USING btree (touched_at) WHERE (length(direction) = 2);


--
-- Name: dead_letter_saga; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX dead_letter_saga ON outbox.dead_letter USING btree (saga_id);


--
-- Name: dead_letter_unannounced; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX dead_letter_unannounced ON outbox.dead_letter USING btree (announce_at) WHERE (announce_at IS NOT NULL);


--
-- Name: inbox_failing; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX inbox_failing ON outbox.inbox USING btree (id) WHERE ((error IS NOT NULL) AND (NOT dead));


--
-- Name: inbox_last_of_key; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX inbox_last_of_key ON outbox.inbox USING btree (ordering_key) WHERE ((ordering_key IS NOT NULL) AND (next IS NULL));


--
-- Name: inbox_line; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX inbox_line ON outbox.inbox USING btree (waits_for, waiting_since) WHERE (waits_for IS NOT NULL);


--
-- Name: inbox_ready; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX inbox_ready ON outbox.inbox USING btree (name, run_at, id) WHERE ((run_at IS NOT NULL) AND (claim IS NULL) AND (NOT suspect));


--
-- Name: inbox_saga; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX inbox_saga ON outbox.inbox USING btree (saga_id) WHERE (saga_id IS NOT NULL);


--
-- Name: inbox_watched; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX inbox_watched ON outbox.inbox USING btree (run_at) WHERE ((claim IS NOT NULL) OR suspect);


--
-- Name: lock_age; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX lock_age ON outbox.lock USING btree (since);


--
-- Name: lock_holder; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX lock_holder ON outbox.lock USING btree (saga_id);


--
-- Name: message_xact; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX message_xact ON outbox.message USING btree (xact);


--
-- Name: parked_line; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX parked_line ON outbox.parked USING btree (ordering_key, turn) WHERE (ordering_key IS NOT NULL);


--
-- Name: parked_pending; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX parked_pending ON outbox.parked USING btree (created_at) WHERE (state = 'pending'::text);


--
-- Name: parked_retry; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX parked_retry ON outbox.parked USING btree (retry_at) WHERE (retry_at IS NOT NULL);


--
-- Name: released_age; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX released_age ON outbox.released USING btree (at);


--
-- Name: saga_by_state; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX saga_by_state ON outbox.saga USING btree (state, created_at);


--
-- Name: saga_call_deadline; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX saga_call_deadline ON outbox.saga_call USING btree (deadline) WHERE (deadline IS NOT NULL);


--
-- Name: saga_finished; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX saga_finished ON outbox.saga USING btree (ended_at) WHERE (ended_at IS NOT NULL);


--
-- Name: saga_unfinished; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX saga_unfinished ON outbox.saga USING btree (name, version) WHERE (state <> ALL (ARRAY['completed'::text, 'compensated'::text]));


--
-- Name: seen_age; Type: INDEX; Schema: outbox; Owner: -
--

CREATE INDEX seen_age ON outbox.seen USING btree (seen_at);


--
-- PostgreSQL database dump complete
--

