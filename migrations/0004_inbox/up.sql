-- The inbox: how messages get in, and how workers claim them.

-- A row is deleted when it has been handled.
CREATE TABLE outbox.inbox (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    received_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- When it may run; under a claim, when that runs out; NULL behind another row of its key, or dead.
    run_at       timestamptz,
    -- The following row of its key. Appending writes this row, so it cannot race with finishing it.
    next         bigint,
    claim        uuid,
    claimed_at   timestamptz,
    attempts     integer NOT NULL DEFAULT 0,
    -- A worker vanished while holding it, so it runs alone.
    suspect      boolean NOT NULL DEFAULT false,
    -- A dead letter leaves its row here to hold its place.
    dead         boolean NOT NULL DEFAULT false,
    -- Set on replies and other news for one of this service's sagas.
    saga_id      uuid,
    -- Set on commands whose sender wants an answer: see outbox.barrier.
    call         text,
    error        text,
    -- Set while it stands in line for a lock.
    waits_for     text,
    waiting_since timestamptz,
    wait_until    timestamptz,
    sender       text NOT NULL,
    message_id   text NOT NULL,
    name         text COLLATE "C" NOT NULL,
    exchange     text NOT NULL,
    routing_key  text NOT NULL,
    ordering_key text,
    content_type text,
    headers      jsonb,
    properties   jsonb,
    payload      bytea NOT NULL
);
CREATE INDEX inbox_ready ON outbox.inbox (name, run_at, id) WHERE run_at IS NOT NULL AND claim IS NULL AND NOT suspect;
CREATE INDEX inbox_watched ON outbox.inbox (run_at) WHERE claim IS NOT NULL OR suspect;
CREATE INDEX inbox_last_of_key ON outbox.inbox (ordering_key) WHERE ordering_key IS NOT NULL AND next IS NULL;
CREATE INDEX inbox_saga ON outbox.inbox (saga_id) WHERE saga_id IS NOT NULL;
CREATE INDEX inbox_line ON outbox.inbox (waits_for, waiting_since) WHERE waits_for IS NOT NULL;
CREATE INDEX inbox_failing ON outbox.inbox (id) WHERE error IS NOT NULL AND NOT dead;

-- Every id received within the deduplication window.
CREATE TABLE outbox.seen (
    seen_at    timestamptz NOT NULL DEFAULT now(),
    sender     text COLLATE "C",
    message_id text COLLATE "C",
    PRIMARY KEY (sender, message_id)
);
CREATE INDEX seen_age ON outbox.seen (seen_at);

-- The names that workers have asked for: since when without a break, and when last.
CREATE TABLE outbox.handler (
    name    text COLLATE "C" PRIMARY KEY,
    since   timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
);

CREATE FUNCTION outbox.receive(
    sender text, message_id text, name text, exchange text, routing_key text, ordering_key text,
    content_type text, headers jsonb, properties jsonb, payload bytea, run_at timestamptz DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    call text;
    new_id bigint;
BEGIN
    IF name = 'outbox.release' AND outbox.is_saga_call('saga:' || (headers ->> 'outbox-saga-id') || ':-:do:0') THEN
        PERFORM outbox.release((headers ->> 'outbox-saga-id')::uuid);
        RETURN;
    END IF;
    -- Events often pass a correlation id along, so only what was addressed to us counts as a call.
    IF exchange IN ('', 'outbox.commands') AND properties IS NOT NULL THEN
        IF outbox.is_saga_call(properties ->> 'correlation_id') THEN
            call := properties ->> 'correlation_id';
            IF outbox.tell_saga(call, headers ->> 'outbox-outcome', content_type, payload, headers) THEN
                RETURN;
            ELSIF NOT coalesce(properties ? 'reply_to' AND headers ? 'outbox-saga-id', false) THEN
                call := NULL;
            END IF;
        END IF;
        IF call IS NULL AND properties ? 'reply_to' THEN
            call := format('request:%s:-:do:0', gen_random_uuid());
        END IF;
    END IF;

    IF message_id <> '' THEN
        INSERT INTO outbox.seen (sender, message_id) VALUES (sender, message_id) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    ELSE
        message_id := gen_random_uuid();
    END IF;

    new_id := nextval('outbox.inbox_id_seq');
    run_at := coalesce(run_at, clock_timestamp());
    IF ordering_key IS NOT NULL THEN
        IF octet_length(ordering_key) > 255 THEN
            ordering_key := encode(sha256(convert_to(ordering_key, 'UTF8')), 'hex');
        END IF;
        UPDATE outbox.inbox i SET next = new_id WHERE i.ordering_key = receive.ordering_key AND next IS NULL;
        IF FOUND THEN
            run_at := NULL;
        END IF;
    END IF;
    INSERT INTO outbox.inbox (id, run_at, call, sender, message_id, name, exchange, routing_key, ordering_key,
        content_type, headers, properties, payload)
    OVERRIDING SYSTEM VALUE
    VALUES (new_id, run_at, call, sender, message_id, name, exchange, routing_key, ordering_key,
        content_type, headers, properties, payload);
END $$;

-- Stores a batch of deliveries. Where `deaths` has a reason, the routing key is the queue it died in.
CREATE FUNCTION outbox.store(
    fence bigint, senders text[], message_ids text[], names text[], exchanges text[], routing_keys text[],
    content_types text[], all_headers jsonb[], all_properties jsonb[], payloads bytea[], deaths text[]
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    d record;
BEGIN
    PERFORM outbox.check_fence(fence);
    -- The broker forgets these once this commits.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    FOR d IN
        SELECT * FROM unnest(senders, message_ids, names, exchanges, routing_keys, content_types, all_headers,
            all_properties, payloads, deaths)
            u (sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload, death)
    LOOP
        IF d.death IS NULL THEN
            PERFORM outbox.receive(d.sender, d.message_id, d.name, d.exchange, d.routing_key,
                d.headers ->> 'outbox-ordering-key', d.content_type, d.headers, d.properties, d.payload);
        ELSE
            PERFORM outbox.take_back(d.routing_key, d.death, d.message_id, d.name, d.content_type, d.headers,
                d.properties, d.payload);
        END IF;
    END LOOP;
END $$;

-- How many rows a live worker could run now, counted up to `most`.
CREATE FUNCTION outbox.runnable(most integer) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM outbox.handler h, LATERAL (
            SELECT FROM outbox.inbox WHERE name = h.name AND run_at <= now() AND claim IS NULL AND NOT suspect LIMIT most) ready
        WHERE seen_at > now() - interval '15 seconds' LIMIT most) counted);
END $$;

-- Says that a worker with these names is alive, and frees their rows that other workers abandoned.
-- Returns whether suspects wait.
CREATE FUNCTION outbox.attend(names text[]) RETURNS boolean LANGUAGE plpgsql AS $$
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

CREATE TYPE outbox.claimed AS (
    id bigint, claim uuid, name text, payload bytea, content_type text, headers jsonb, properties jsonb, sender text,
    message_id text, ordering_key text, attempt integer, idempotency_key text, reply_token text, saga_id uuid,
    suspect boolean, ready_at timestamptz
);

-- Claims rows that can run now. Commit this before handling them. `alone` says that the caller's
-- process runs nothing else, so that it can be given a suspect. `since` skips rows that were ready
-- before then, and with them the deleted ones that an old snapshot keeps in the index.
CREATE FUNCTION outbox.claim(
    names text[], max_rows integer DEFAULT 1, hold interval DEFAULT '30 seconds', alone boolean DEFAULT true,
    since timestamptz DEFAULT NULL
) RETURNS SETOF outbox.claimed LANGUAGE plpgsql AS $$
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

-- Keeps claims alive under handlers that take long.
CREATE FUNCTION outbox.renew(ids bigint[], claims uuid[], hold interval DEFAULT '30 seconds')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox.inbox SET run_at = clock_timestamp() + hold WHERE id = ANY (ARRAY(
        SELECT (SELECT i.id FROM outbox.inbox i WHERE i.id = held.id AND (i.claim = held.claim) IS TRUE
                FOR UPDATE SKIP LOCKED)
        FROM unnest(ids, claims) held (id, claim)));
END $$;

-- Deletes a row and lets the next of its key run.
CREATE FUNCTION outbox.remove_from_inbox(finished bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    follower bigint;
    resource text;
BEGIN
    DELETE FROM outbox.inbox WHERE id = finished RETURNING next, waits_for INTO follower, resource;
    IF resource IS NOT NULL THEN
        PERFORM outbox.wake(resource);
    END IF;
    IF follower IS NOT NULL THEN
        UPDATE outbox.inbox SET run_at = clock_timestamp() WHERE id = follower;
    END IF;
END $$;

-- Locks a claimed row, or fails the transaction if the claim no longer stands.
CREATE FUNCTION outbox.own(id bigint, claim uuid) RETURNS outbox.inbox LANGUAGE plpgsql AS $$
DECLARE
    m outbox.inbox;
BEGIN
    SELECT * INTO m FROM outbox.inbox i WHERE i.id = own.id FOR UPDATE;
    IF m.claim = claim THEN
        RETURN m;
    END IF;
    RAISE 'outbox: the claim on inbox row % has run out, and another worker has the message: roll back', id
        USING ERRCODE = 'OB002';
END $$;

-- Gives a row back, to run after `delay`. It uses no attempt.
CREATE FUNCTION outbox.postpone(id bigint, claim uuid, delay interval DEFAULT '0')
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m outbox.inbox;
BEGIN
    UPDATE outbox.inbox i SET claim = NULL, suspect = false, run_at = clock_timestamp() + coalesce(delay, '0')
    WHERE i.id = postpone.id AND (i.claim = postpone.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM outbox.leave_line(m);
    END IF;
END $$;

-- Counts an attempt. Call it after rolling the handler's transaction back.
CREATE FUNCTION outbox.fail(
    id bigint, claim uuid, error text, reason text DEFAULT 'handler_failed',
    max_attempts integer DEFAULT NULL, retry_base interval DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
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
