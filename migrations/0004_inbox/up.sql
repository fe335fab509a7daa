-- The inbox: how messages get in, and how workers claim them.

-- A row is deleted when it has been handled.
CREATE TABLE @schema@.inbox (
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
    -- Set on commands whose sender wants an answer: see @schema@.barrier.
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
    ordering_key text COLLATE "C",
    content_type text,
    headers      jsonb,
    properties   jsonb,
    payload      bytea NOT NULL
);
CREATE INDEX inbox_ready ON @schema@.inbox (name, run_at, id) WHERE run_at IS NOT NULL AND claim IS NULL AND NOT suspect;
CREATE INDEX inbox_watched ON @schema@.inbox (run_at) WHERE claim IS NOT NULL OR suspect;
CREATE INDEX inbox_last_of_key ON @schema@.inbox (ordering_key) WHERE ordering_key IS NOT NULL AND next IS NULL;
CREATE INDEX inbox_saga ON @schema@.inbox (saga_id) WHERE saga_id IS NOT NULL;
CREATE INDEX inbox_line ON @schema@.inbox (waits_for, waiting_since) WHERE waits_for IS NOT NULL;
CREATE INDEX inbox_failing ON @schema@.inbox (id) WHERE error IS NOT NULL AND NOT dead;

-- Every id received within the deduplication window.
CREATE TABLE @schema@.seen (
    seen_at    timestamptz NOT NULL DEFAULT now(),
    sender     text COLLATE "C",
    message_id text COLLATE "C",
    PRIMARY KEY (sender, message_id)
);
CREATE INDEX seen_age ON @schema@.seen (seen_at);

-- The names that workers have asked for: since when without a break, and when last.
CREATE TABLE @schema@.handler (
    name    text COLLATE "C" PRIMARY KEY,
    since   timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
);

CREATE TYPE @schema@.delivery AS (
    sender text, message_id text, name text, exchange text, routing_key text, ordering_key text,
    content_type text, headers jsonb, properties jsonb, payload bytea
);

-- The one way in for deliveries, in the order given. A reply to one of this service's sagas becomes
-- news for it, a release is done at once, and a message whose id has been seen is dropped.
CREATE FUNCTION @schema@.receive_all(deliveries @schema@.delivery[], not_before timestamptz DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := coalesce(not_before, clock_timestamp());
    releases uuid[];
BEGIN
    WITH delivered AS MATERIALIZED (
        SELECT d.*, saga.id AS saga_id, @schema@.plan_inbox(saga.name, saga.version) AS plan_inbox, saga.trace
        FROM (
            -- Events often pass a correlation id along, so only what was addressed to us counts as a call.
            SELECT *, CASE WHEN exchange IN ('', 'outbox.commands') AND @schema@.is_saga_call(properties ->> 'correlation_id')
                THEN properties ->> 'correlation_id' END AS saga_call,
                CASE WHEN name = 'outbox.release' AND @schema@.is_saga_call('saga:' || (headers ->> 'outbox-saga-id') || ':-:do:0')
                THEN (headers ->> 'outbox-saga-id')::uuid END AS released
            FROM unnest(deliveries) WITH ORDINALITY OFFSET 0) d
        LEFT JOIN LATERAL (SELECT id, name, version, trace FROM @schema@.saga WHERE id = split_part(saga_call, ':', 2)::uuid OFFSET 0) saga ON true
    ), news AS (
        INSERT INTO @schema@.inbox (run_at, saga_id, sender, message_id, name, exchange, routing_key, content_type, headers, payload)
        SELECT moment, saga_id, '', saga_id, plan_inbox, '', '', content_type,
            @schema@.news_of_reply(saga_call, headers ->> 'outbox-outcome', headers) || trace,
            @schema@.body_of_reply(headers ->> 'outbox-outcome', payload)
        FROM delivered WHERE saga_id IS NOT NULL AND released IS NULL
    ), unseen AS (
        INSERT INTO @schema@.seen (sender, message_id)
        SELECT sender, message_id FROM delivered WHERE saga_id IS NULL AND released IS NULL AND message_id <> ''
        ON CONFLICT DO NOTHING RETURNING sender, message_id
    ), fresh AS MATERIALIZED (
        SELECT *, nextval('@schema@.inbox_id_seq') AS id,
            CASE WHEN octet_length(ordering_key) > 255 THEN encode(sha256(convert_to(ordering_key, 'UTF8')), 'hex')
                 ELSE ordering_key END COLLATE "C" AS key
        FROM delivered
        WHERE saga_id IS NULL AND released IS NULL AND (coalesce(message_id, '') = ''
            OR (sender, message_id) IN (SELECT * FROM unseen)
            AND ordinality IN (SELECT min(ordinality) FROM delivered WHERE saga_id IS NULL AND released IS NULL GROUP BY sender, message_id))
    ), appended AS (
        UPDATE @schema@.inbox i SET next = first.id
        FROM (SELECT min(id) AS id, ARRAY(SELECT id FROM @schema@.inbox WHERE ordering_key = key AND next IS NULL) AS last
              FROM fresh WHERE key IS NOT NULL GROUP BY key) first
        WHERE i.id = ANY (first.last) RETURNING first.id
    ), stored AS (
        INSERT INTO @schema@.inbox (id, next, run_at, call, sender, message_id, name, exchange, routing_key, ordering_key,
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
        PERFORM @schema@.release(saga) FROM unnest(releases) saga;
    END IF;
END $$;

CREATE FUNCTION @schema@.receive(
    sender text, message_id text, name text, exchange text, routing_key text, ordering_key text,
    content_type text, headers jsonb, properties jsonb, payload bytea, run_at timestamptz DEFAULT NULL
) RETURNS void LANGUAGE sql
RETURN @schema@.receive_all(ARRAY[(sender, message_id, name, exchange, routing_key, ordering_key, content_type, headers,
    properties, payload)::@schema@.delivery], run_at);

-- Stores a batch from the broker. Where `deaths` has a reason, the routing key is the queue it died in.
CREATE FUNCTION @schema@.store(
    fence bigint, senders text[], message_ids text[], names text[], exchanges text[], routing_keys text[],
    content_types text[], all_headers jsonb[], all_properties jsonb[], payloads bytea[], deaths text[]
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
    PERFORM @schema@.check_fence(fence);
    -- The broker forgets these once this commits.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    PERFORM @schema@.receive_all(ARRAY(
        SELECT (sender, id, name, exchange, routing_key, headers ->> 'outbox-ordering-key', type, headers, properties, payload)::@schema@.delivery
        FROM unnest(senders, message_ids, names, exchanges, routing_keys, content_types, all_headers, all_properties, payloads, deaths)
            d (sender, id, name, exchange, routing_key, type, headers, properties, payload, death)
        WHERE death IS NULL));
    IF array_remove(deaths, NULL) <> '{}' THEN
        PERFORM @schema@.take_back(queue, death, id, name, type, headers, properties, payload)
        FROM unnest(routing_keys, deaths, message_ids, names, content_types, all_headers, all_properties, payloads)
            d (queue, death, id, name, type, headers, properties, payload)
        WHERE death IS NOT NULL;
    END IF;
END $$;

-- How many rows a live worker could run now, counted up to `most`.
CREATE FUNCTION @schema@.runnable(most integer) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM @schema@.handler h, LATERAL (
            SELECT FROM @schema@.inbox WHERE name = h.name AND run_at <= now() AND claim IS NULL AND NOT suspect LIMIT most) ready
        WHERE seen_at > now() - interval '15 seconds' LIMIT most) counted);
END $$;

-- Says that a worker with these names is alive, and frees their rows that other workers abandoned.
-- Returns whether suspects wait.
CREATE FUNCTION @schema@.attend(names text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    INSERT INTO @schema@.handler
    SELECT n FROM unnest(names) n WHERE (SELECT true FROM @schema@.handler WHERE name = n) IS NULL ORDER BY n
    ON CONFLICT DO NOTHING;
    UPDATE @schema@.handler SET seen_at = now(), since = CASE WHEN seen_at > now() - interval '1 minute' THEN since ELSE now() END
    WHERE name = ANY (ARRAY(
        SELECT name FROM @schema@.handler WHERE name = ANY (names) AND seen_at < now() - interval '1 second'
        FOR UPDATE SKIP LOCKED));

    FOR m IN
        SELECT * FROM @schema@.inbox WHERE claim IS NOT NULL AND run_at <= clock_timestamp() AND name = ANY (names)
        FOR UPDATE SKIP LOCKED
    LOOP
        IF m.suspect AND pg_postmaster_start_time() < m.claimed_at AND NOT EXISTS (
            SELECT FROM @schema@.lease
            WHERE steady_since > m.claimed_at OR expires_at BETWEEN m.claimed_at AND clock_timestamp())
        THEN
            PERFORM @schema@.fail(m.id, m.claim, 'its worker died or stopped answering, more than once, while it ran');
        END IF;
        UPDATE @schema@.inbox SET claim = NULL, suspect = true WHERE id = m.id AND NOT dead;
    END LOOP;
    RETURN EXISTS (
        SELECT FROM @schema@.inbox WHERE suspect AND claim IS NULL AND run_at <= clock_timestamp() AND name = ANY (names));
END $$;

CREATE TYPE @schema@.claimed AS (
    id bigint, claim uuid, name text, payload bytea, content_type text, headers jsonb, properties jsonb, sender text,
    message_id text, ordering_key text, attempt integer, idempotency_key text, reply_token text, saga_id uuid,
    suspect boolean, ready_at timestamptz
);

-- Claims rows that can run now. Commit this before handling them. `alone` says that the caller's
-- process runs nothing else, so that it can be given a suspect. `since` skips rows that were ready
-- before then, and with them the deleted ones that an old snapshot keeps in the index.
CREATE FUNCTION @schema@.claim(
    names text[], max_rows integer DEFAULT 1, hold interval DEFAULT '30 seconds', alone boolean DEFAULT true,
    since timestamptz DEFAULT NULL
) RETURNS SETOF @schema@.claimed LANGUAGE plpgsql AS $$
DECLARE
    token uuid := gen_random_uuid();
    moment timestamptz;
    ids bigint[];
    oldest timestamptz;
BEGIN
    IF (SELECT count(*) FROM @schema@.handler h WHERE h.name = ANY (names) AND seen_at > now() - interval '2 seconds')
        < cardinality(names)
    THEN
        PERFORM @schema@.attend(names);
    END IF;
    moment := clock_timestamp();
    IF alone THEN
        SELECT ARRAY[i.id] INTO ids FROM @schema@.inbox i
        WHERE i.suspect AND i.claim IS NULL AND run_at <= moment AND i.name = ANY (names)
        ORDER BY run_at LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    IF ids IS NULL THEN
        -- Names take turns, so that a flood of one does not starve the others.
        SELECT array_agg(id), min(run_at) INTO ids, oldest FROM (
            SELECT id, run_at, size, sum(size) OVER (ORDER BY turn, run_at, id ROWS UNBOUNDED PRECEDING) AS total
            FROM unnest(names) wanted, LATERAL (
                SELECT *, row_number() OVER (ORDER BY run_at, id) AS turn FROM (
                    SELECT i.id, run_at, octet_length(i.payload) AS size FROM @schema@.inbox i
                    WHERE i.name = wanted AND run_at BETWEEN coalesce(claim.since, '-infinity') AND moment
                      AND i.claim IS NULL AND NOT i.suspect
                    ORDER BY run_at, i.id LIMIT max_rows FOR UPDATE SKIP LOCKED) oldest) ready
            ORDER BY turn, run_at, id LIMIT max_rows) batch
        WHERE total - size < 8388608;
    END IF;
    IF ids IS NOT NULL THEN
        RETURN QUERY
        UPDATE @schema@.inbox i SET claim = token, claimed_at = moment, run_at = moment + hold WHERE i.id = ANY (ids)
        RETURNING i.id, i.claim, i.name, i.payload, i.content_type, i.headers, i.properties, i.sender, i.message_id,
            i.ordering_key, i.attempts + 1, coalesce(i.call, i.sender || ':' || i.message_id), i.call, i.saga_id, i.suspect, oldest;
    END IF;
END $$;

-- Keeps claims alive under handlers that take long.
CREATE FUNCTION @schema@.renew(ids bigint[], claims uuid[], hold interval DEFAULT '30 seconds')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @schema@.inbox SET run_at = clock_timestamp() + hold WHERE id = ANY (ARRAY(
        SELECT (SELECT i.id FROM @schema@.inbox i WHERE i.id = held.id AND (i.claim = held.claim) IS TRUE
                FOR UPDATE SKIP LOCKED)
        FROM unnest(ids, claims) held (id, claim)));
END $$;

-- Deletes a row and lets the next of its key run. Given a claim that no longer stands, it fails the transaction.
CREATE FUNCTION @schema@.remove_from_inbox(finished bigint, held uuid DEFAULT NULL) RETURNS @schema@.inbox LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    DELETE FROM @schema@.inbox WHERE id = finished AND (held IS NULL OR claim = held) RETURNING * INTO m;
    IF NOT FOUND AND held IS NOT NULL THEN
        RETURN @schema@.claim_lost();
    END IF;
    IF m.waits_for IS NOT NULL THEN
        PERFORM @schema@.wake(m.waits_for);
    END IF;
    IF m.next IS NOT NULL THEN
        UPDATE @schema@.inbox SET run_at = clock_timestamp() WHERE id = m.next;
    END IF;
    RETURN m;
END $$;

CREATE FUNCTION @schema@.claim_lost() RETURNS @schema@.inbox LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'outbox: the claim has run out, and another worker has the message: roll back' USING ERRCODE = 'OB002';
END $$;

-- Locks a claimed row, or fails the transaction if the claim no longer stands.
CREATE FUNCTION @schema@.own(id bigint, claim uuid) RETURNS @schema@.inbox LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    SELECT * INTO m FROM @schema@.inbox i WHERE i.id = own.id FOR UPDATE;
    RETURN CASE WHEN m.claim = claim THEN m ELSE @schema@.claim_lost() END;
END $$;

-- Gives a row back, to run after `delay`. It uses no attempt.
CREATE FUNCTION @schema@.postpone(id bigint, claim uuid, delay interval DEFAULT '0')
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    UPDATE @schema@.inbox i SET claim = NULL, suspect = false, run_at = clock_timestamp() + coalesce(delay, '0')
    WHERE i.id = postpone.id AND (i.claim = postpone.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM @schema@.leave_line(m);
    END IF;
END $$;

-- Counts an attempt. Call it after rolling the handler's transaction back.
CREATE FUNCTION @schema@.fail(
    id bigint, claim uuid, error text, reason text DEFAULT 'handler_failed',
    max_attempts integer DEFAULT NULL, retry_base interval DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    IF (reason IN ('handler_failed', 'undecodable')) IS NOT TRUE THEN
        PERFORM @schema@.reject('reason', 'must be handler_failed or undecodable');
    END IF;
    UPDATE @schema@.inbox i
    SET claim = NULL, suspect = false, attempts = attempts + 1, error = left(coalesce(fail.error, ''), 2000),
        run_at = clock_timestamp() + @schema@.backoff(attempts + 1, retry_base)
    WHERE i.id = fail.id AND (i.claim = fail.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM @schema@.leave_line(m);
    END IF;
    IF m.attempts >= coalesce(max_attempts, (SELECT s.max_attempts FROM @schema@.service s)) THEN
        PERFORM @schema@.give_up(m, reason);
    END IF;
END $$;
