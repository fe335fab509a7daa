-- How deliveries get into the inbox.
--
-- Duplicates. A message is a duplicate if `seen` has its sender, name and id. Release 0.1.0 recorded
-- no names, so its rows have the empty name, which matches any.
--
-- Key lines. The rows of one sender and one ordering key form a linked list through `next`. Only the
-- first has a `run_at`, and deleting it gives the second one. Appending writes the last row, so it
-- cannot race with that row being finished: one of the two waits, and then sees what the other did.

-- The inbox name under which workers that have a plan get its sagas' events.
CREATE OR REPLACE FUNCTION @schema@.plan_inbox(name text, version integer) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'outbox.saga:' || name || ':' || version::text;

-- An ordering key as the inbox stores it. A foreign publisher's may be too long for an index.
CREATE OR REPLACE FUNCTION @schema@.stored_key(key text) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN octet_length(key) > 255 THEN encode(sha256(convert_to(key, 'UTF8')), 'hex') ELSE key END;

CREATE OR REPLACE FUNCTION @schema@.reply_outcome(header text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN header IN ('ok', 'refused') THEN header ELSE 'failed' END;

-- A reply with no valid outcome has failed, and its body is replaced by the reason.
CREATE OR REPLACE FUNCTION @schema@.reply_body(header text, body bytea) RETURNS bytea LANGUAGE sql STABLE
RETURN CASE WHEN header IN ('ok', 'refused', 'failed') THEN body ELSE convert_to(
    'the reply''s header outbox-outcome is ' || coalesce(quote_literal(left(header, 40)), 'missing')
    || ': set it to ok, refused or failed', 'UTF8') END;

-- The one way in for deliveries, in the order given. Each is a release, a reply to a saga, or a message.
CREATE OR REPLACE FUNCTION @schema@.receive_all(deliveries @schema@.delivery[], not_before timestamptz DEFAULT NULL)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    moment timestamptz := coalesce(not_before, clock_timestamp());
    releases uuid[];
    duplicates bigint;
    unwanted_replies bigint;
BEGIN
    WITH parsed AS MATERIALIZED (
        -- Events often pass a correlation id along, so only what was addressed to us can belong to a call.
        SELECT *, exchange IN ('', 'outbox.commands') AS is_addressed,
            CASE WHEN exchange IN ('', 'outbox.commands') AND starts_with(properties ->> 'correlation_id', 'saga:')
                THEN @schema@.parse_call(properties ->> 'correlation_id') END AS saga_call,
            CASE WHEN name = 'outbox.release'
                AND headers ->> 'outbox-saga-id' ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$'
                THEN (headers ->> 'outbox-saga-id')::uuid END AS released_saga
        FROM unnest(deliveries) WITH ORDINALITY
    ), classified AS MATERIALIZED (
        SELECT d.*, saga.id AS saga_id, @schema@.plan_inbox(saga.name, saga.version) AS plan_inbox, saga.trace, CASE
            WHEN released_saga IS NOT NULL THEN 'release'
            WHEN saga_call IS NULL THEN 'message'
            WHEN d.name = 'outbox.reply' OR headers ? 'outbox-outcome' THEN 'reply'
            -- What is left is a command, or a reply that lacks its outcome.
            WHEN (SELECT true FROM @schema@.handler h WHERE h.name = d.name) THEN 'message'
            WHEN saga.id IS NOT NULL THEN 'reply'
            WHEN d.name = routing_key AND (properties ? 'reply_to') IS NOT TRUE THEN 'reply'
            ELSE 'message' END AS kind
        FROM parsed d LEFT JOIN LATERAL (
            SELECT id, name, version, trace FROM @schema@.saga WHERE id = (saga_call).id OFFSET 0) saga ON true
    ), posted_replies AS (
        INSERT INTO @schema@.inbox (run_at, saga_id, event_kind, event_call, event_outcome, event_has_locks,
            sender, message_id, name, exchange, routing_key, headers, payload)
        SELECT moment, saga_id, 'reply', saga_call, @schema@.reply_outcome(headers ->> 'outbox-outcome'),
            headers ->> 'outbox-locks' = 'true', '', saga_id, plan_inbox, '', '', nullif(trace, '{}'),
            @schema@.reply_body(headers ->> 'outbox-outcome', payload)
        FROM classified WHERE kind = 'reply' AND saga_id IS NOT NULL
    ), first_copies AS MATERIALIZED (
        SELECT sender, name, message_id, min(ordinality) AS ordinality FROM classified d
        WHERE kind = 'message' AND message_id <> '' AND NOT EXISTS (
            -- Release 0.1.0 did not take a CloudEvent's source for its sender.
            SELECT FROM @schema@.seen s
            WHERE s.sender = CASE WHEN d.properties ? 'sender_is_source' THEN '' ELSE d.sender END
                AND s.message_id = d.message_id AND s.name = '' OFFSET 0)
        GROUP BY sender, name, message_id
    ), newly_seen AS (
        INSERT INTO @schema@.seen (sender, name, message_id) SELECT sender, name, message_id FROM first_copies
        ON CONFLICT DO NOTHING RETURNING sender, name, message_id
    ), fresh AS MATERIALIZED (
        SELECT *, nextval('@schema@.inbox_id_seq') AS id, @schema@.stored_key(ordering_key) COLLATE "C" AS key
        FROM classified
        WHERE kind = 'message' AND (coalesce(message_id, '') = ''
            OR ordinality IN (SELECT ordinality FROM first_copies)
            AND (sender, name, message_id) IN (SELECT sender, name, message_id FROM newly_seen))
    ), appended_to_lines AS (
        UPDATE @schema@.inbox i SET next = line.first_new
        FROM (
            SELECT min(f.id) AS first_new, ARRAY(
                SELECT tail.id FROM @schema@.inbox tail
                WHERE tail.ordering_key = f.key AND tail.sender = f.sender AND tail.next IS NULL) AS tail
            FROM fresh f WHERE f.key IS NOT NULL GROUP BY f.sender, f.key) line
        WHERE i.id = ANY (line.tail) RETURNING line.first_new
    ), stored AS (
        INSERT INTO @schema@.inbox (id, next, run_at, call, sender, message_id, name, exchange, routing_key,
            ordering_key, content_type, headers, properties, payload)
        OVERRIDING SYSTEM VALUE
        SELECT id, CASE WHEN key IS NOT NULL THEN lead(id) OVER line END,
            CASE WHEN key IS NULL OR lag(id) OVER line IS NULL AND id NOT IN (SELECT first_new FROM appended_to_lines)
                THEN moment END,
            CASE WHEN (is_addressed AND properties ->> 'reply_to' <> '') IS NOT TRUE THEN NULL
                 WHEN saga_call IS NOT NULL AND headers ? 'outbox-saga-id' THEN saga_call
                 ELSE @schema@.new_request() END,
            sender, coalesce(nullif(message_id, ''), gen_random_uuid()::text), name, exchange, routing_key, key,
            content_type, headers, properties, payload
        FROM fresh WINDOW line AS (PARTITION BY sender, key ORDER BY id)
    )
    SELECT array_agg(released_saga) FILTER (WHERE kind = 'release'),
        count(*) FILTER (WHERE kind = 'message') - (SELECT count(*) FROM fresh),
        count(*) FILTER (WHERE kind = 'reply' AND saga_id IS NULL)
    INTO releases, duplicates, unwanted_replies FROM classified;

    IF releases IS NOT NULL THEN
        PERFORM @schema@.release(saga) FROM unnest(releases) saga;
    END IF;
    IF duplicates + unwanted_replies > 0 THEN
        PERFORM @schema@.count_dropped('duplicate', duplicates), @schema@.count_dropped('late_reply', unwanted_replies);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @schema@.receive(
    sender text, message_id text, name text, exchange text, routing_key text, ordering_key text,
    content_type text, headers jsonb, properties jsonb, payload bytea, run_at timestamptz DEFAULT NULL
) RETURNS void LANGUAGE sql
RETURN @schema@.receive_all(ARRAY[(sender, message_id, name, exchange, routing_key, ordering_key, content_type, headers,
    properties, payload)::@schema@.delivery], run_at);

-- Stores a batch from the broker. Where `deaths` has a reason, the routing key is the queue it died in.
CREATE OR REPLACE FUNCTION @schema@.store(
    fence bigint, senders text[], message_ids text[], names text[], exchanges text[], routing_keys text[],
    content_types text[], all_headers jsonb[], all_properties jsonb[], payloads bytea[], deaths text[]
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' @indexes_only@ AS $$
BEGIN
    PERFORM @schema@.check_fence(fence);
    -- The broker forgets these once this commits.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    PERFORM @schema@.receive_all(ARRAY(
        SELECT (sender, id, name, exchange, routing_key, headers ->> 'outbox-ordering-key', type, headers, properties,
            payload)::@schema@.delivery
        FROM unnest(senders, message_ids, names, exchanges, routing_keys, content_types, all_headers, all_properties,
            payloads, deaths)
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
CREATE OR REPLACE FUNCTION @schema@.runnable(most integer) RETURNS bigint LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM @schema@.handler h, LATERAL (
            SELECT FROM @schema@.inbox
            WHERE name = h.name AND run_at <= now() AND claim IS NULL AND NOT suspect LIMIT most) ready
        WHERE seen_at > now() - interval '15 seconds' LIMIT most) counted);
END $$;
