-- How deliveries get into the inbox.
--
-- Duplicates. A message is a duplicate if `seen` has its sender, name and id. Release 0.1.0 recorded
-- no names, so its rows have the empty name, which matches any.
--
-- Copies. An event that is no duplicate is stored once for each listener. See subscriptions.sql.
--
-- Key lines. The rows of one sender and one ordering key form a linked list through `next`, and each
-- listener has its own. Only the first has a `run_at`, and deleting it gives the second one. Appending
-- writes the last row, so it cannot race with that row being finished.
--
-- A worker may pause while it has the last row locked, so intake never waits for that lock. The new
-- row then notes which row it `follows`, and link_lines joins the two later.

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

-- The one way in for deliveries, in the order given. Each is a release, a reply to a saga, a notice about a call, or a message.
--
-- `tails` has, for each delivery, an id that no line of its key ends before, or NULL. An old snapshot keeps a key's
-- finished rows in the index, and this id lets the lookup stop before them. On return, `tails` has such an id for
-- each keyed delivery that was stored, and 0 for the others. `last_id` is that of the last row stored.
CREATE OR REPLACE FUNCTION @schema@.receive_all(
    deliveries @schema@.delivery[], not_before timestamptz, INOUT tails bigint[], OUT has_unlinked boolean,
    OUT last_id bigint
) LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    moment timestamptz := coalesce(not_before, clock_timestamp());
    known_tails bigint[] := tails;
    has_listeners boolean := (SELECT has_had_listeners FROM @schema@.service);
    has_handovers boolean := has_listeners AND @schema@.choose_lines(deliveries);
    first_id bigint;
    notices bigint[];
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
            WHEN d.name IN ('outbox.waiting', 'outbox.extended') THEN 'notice'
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
        SELECT *, nextval('@schema@.inbox_id_seq') AS id, @schema@.stored_key(ordering_key) COLLATE "C" AS key,
            (copy).line COLLATE "C" AS line
        FROM (
            SELECT *, unnest(CASE WHEN has_listeners AND NOT is_addressed
                THEN @schema@.copies_of((sender, NULL, name, exchange, routing_key, ordering_key, NULL, NULL, NULL, NULL)
                    ::@schema@.delivery, has_handovers)
                ELSE ARRAY[(NULL, '')::@schema@.event_copy] END) AS copy
            FROM classified
            WHERE kind = 'message' AND (coalesce(message_id, '') = ''
                OR ordinality IN (SELECT ordinality FROM first_copies)
                AND (sender, name, message_id) IN (SELECT sender, name, message_id FROM newly_seen))) copies
    ), line AS MATERIALIZED (
        SELECT first_new, (
            SELECT tail.id FROM @schema@.inbox tail
            WHERE tail.ordering_key = keyed.key AND tail.sender = keyed.sender AND tail.next IS NULL
              AND -tail.id <= -keyed.known_tail AND tail.line = keyed.line
            ORDER BY -tail.id LIMIT 1) AS tail
        FROM (
            SELECT sender, key, line, min(id) AS first_new, coalesce(max(tails[ordinality]), 0) AS known_tail
            FROM fresh WHERE key IS NOT NULL GROUP BY sender, key, line) keyed
    ), linked AS (
        UPDATE @schema@.inbox i SET next = first_new FROM line
        WHERE i.id = ANY (ARRAY(SELECT id FROM @schema@.inbox WHERE id = line.tail FOR UPDATE SKIP LOCKED))
        RETURNING first_new
    ), placed AS (
        SELECT fresh.*, CASE WHEN key IS NOT NULL THEN lead(id) OVER own_line END AS next,
            key IS NULL OR lag(id) OVER own_line IS NULL
                AND id NOT IN (SELECT first_new FROM line WHERE tail IS NOT NULL) AS is_first,
            CASE WHEN id IN (SELECT first_new FROM line WHERE tail IS NOT NULL EXCEPT SELECT first_new FROM linked)
                THEN (SELECT tail FROM line WHERE first_new = id) END AS follows
        FROM fresh WINDOW own_line AS (PARTITION BY sender, key, line ORDER BY id)
    ), stored AS (
        INSERT INTO @schema@.inbox (id, next, follows, run_at, due_at, call, sender, message_id, name, message_name,
            exchange, routing_key, ordering_key, line, content_type, headers, properties, payload)
        OVERRIDING SYSTEM VALUE
        SELECT id, next, follows, CASE WHEN is_first THEN moment END, CASE WHEN NOT is_first THEN moment END,
            CASE WHEN (is_addressed AND properties ->> 'reply_to' <> '') IS NOT TRUE THEN NULL
                 WHEN saga_call IS NOT NULL AND headers ? 'outbox-saga-id' THEN saga_call
                 ELSE @schema@.new_request() END,
            sender, coalesce(nullif(message_id, ''), gen_random_uuid()::text), coalesce((copy).listener, name),
            CASE WHEN (copy).listener IS NOT NULL THEN name END, exchange, routing_key, key, line,
            content_type, headers, properties, payload
        FROM placed RETURNING id, follows
    )
    SELECT array_agg(released_saga) FILTER (WHERE kind = 'release'),
        array_agg(ordinality) FILTER (WHERE kind = 'notice'),
        count(*) FILTER (WHERE kind = 'message' AND message_id <> '') - (SELECT count(*) FROM newly_seen),
        count(*) FILTER (WHERE kind = 'reply' AND saga_id IS NULL),
        CASE WHEN tails IS NOT NULL THEN ARRAY(
            SELECT max(id) FROM (
                SELECT ordinality, id FROM fresh WHERE key IS NOT NULL
                UNION ALL SELECT ordinality, 0 FROM classified) every_delivery
            GROUP BY ordinality ORDER BY ordinality) END,
        EXISTS (SELECT FROM stored WHERE follows IS NOT NULL),
        (SELECT min(id) FROM stored), (SELECT max(id) FROM stored)
    INTO releases, notices, duplicates, unwanted_replies, tails, has_unlinked, first_id, last_id FROM classified;

    -- With listeners, a key has several lines, and these deliveries may have joined only some of them.
    IF has_listeners AND tails IS NOT NULL THEN
        tails := ARRAY(
            SELECT CASE WHEN stored > 0 THEN (
                SELECT i.id FROM @schema@.inbox i
                WHERE i.ordering_key = @schema@.stored_key(d.ordering_key) AND i.sender = d.sender AND i.next IS NULL
                  -- A higher id is from before the schema was made anew.
                  AND -i.id <= -least(coalesce(known, 0), first_id)
                ORDER BY -i.id DESC LIMIT 1) ELSE 0 END
            FROM unnest(deliveries) WITH ORDINALITY d,
                LATERAL (SELECT tails[ordinality], known_tails[ordinality]) tail (stored, known)
            ORDER BY ordinality);
    END IF;
    IF notices IS NOT NULL THEN
        PERFORM @schema@.hear_notice(sender, name, @schema@.parse_call(properties ->> 'correlation_id'), headers)
        FROM unnest(deliveries) WITH ORDINALITY WHERE ordinality IN (SELECT unnest(notices));
    END IF;
    IF releases IS NOT NULL THEN
        PERFORM @schema@.release(saga) FROM unnest(releases) saga;
    END IF;
    IF duplicates + unwanted_replies > 0 THEN
        PERFORM @schema@.count_dropped('duplicate', duplicates), @schema@.count_dropped('late_reply', unwanted_replies);
    END IF;
END $$;

-- With a `run_at`, it is a delayed command of this service to itself.
CREATE OR REPLACE FUNCTION @schema@.receive(
    sender text, message_id text, name text, exchange text, routing_key text, ordering_key text,
    content_type text, headers jsonb, properties jsonb, payload bytea, run_at timestamptz DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored bigint := (@schema@.receive_all(ARRAY[(sender, message_id, name, exchange, routing_key, ordering_key,
        content_type, headers, properties, payload)::@schema@.delivery], run_at, NULL)).last_id;
BEGIN
    IF stored IS NOT NULL AND run_at IS NOT NULL THEN
        INSERT INTO @schema@.delayed (due, place, is_in_inbox, message_id) VALUES (run_at, stored, true, message_id);
    END IF;
END $$;

-- Stores a batch from the broker. Where `deaths` has a reason, the routing key is the queue it died in.
-- `tails` is about the other deliveries, as for receive_all.
CREATE OR REPLACE FUNCTION @schema@.accept(
    senders text[], message_ids text[], names text[], exchanges text[], routing_keys text[],
    content_types text[], all_headers jsonb[], all_properties jsonb[], payloads bytea[], deaths text[],
    INOUT tails bigint[], OUT has_unlinked boolean
) LANGUAGE plpgsql SET lock_timeout = '500ms' @indexes_only@ AS $$
BEGIN
    -- The broker forgets these once this commits.
    PERFORM @schema@.commit_durably(), pg_advisory_xact_lock_shared(@schema@.intake_lock());
    SELECT received.tails, received.has_unlinked INTO tails, has_unlinked FROM @schema@.receive_all(ARRAY(
        SELECT (sender, id, name, exchange, routing_key, headers ->> 'outbox-ordering-key', type, headers, properties,
            payload)::@schema@.delivery
        FROM unnest(senders, message_ids, names, exchanges, routing_keys, content_types, all_headers, all_properties,
            payloads, deaths)
            d (sender, id, name, exchange, routing_key, type, headers, properties, payload, death)
        WHERE death IS NULL), NULL, accept.tails) received;
    IF array_remove(deaths, NULL) <> '{}' THEN
        PERFORM @schema@.take_back(queue, death, id, name, type, headers, properties, payload)
        FROM unnest(routing_keys, deaths, message_ids, names, content_types, all_headers, all_properties, payloads)
            d (queue, death, id, name, type, headers, properties, payload)
        WHERE death IS NOT NULL;
    END IF;
END $$;

-- The same, for the active relay. With no broker, it names the schema whose inbox gets them.
CREATE OR REPLACE FUNCTION @schema@.store(
    fence bigint, its_schema text, senders text[], message_ids text[], names text[], exchanges text[],
    routing_keys text[], content_types text[], all_headers jsonb[], all_properties jsonb[], payloads bytea[],
    deaths text[], INOUT tails bigint[], OUT has_unlinked boolean
) LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
BEGIN
    PERFORM @schema@.check_fence(fence);
    IF its_schema IS NULL THEN
        SELECT * INTO tails, has_unlinked FROM @schema@.accept(senders, message_ids, names, exchanges, routing_keys,
            content_types, all_headers, all_properties, payloads, deaths, tails);
    ELSE
        EXECUTE format('SELECT * FROM %I.accept($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)', its_schema)
        INTO tails, has_unlinked USING senders, message_ids, names, exchanges, routing_keys,
            content_types, all_headers, all_properties, payloads, deaths, tails;
    END IF;
END $$;

-- Links the rows that intake could not link. `first_id` is where to start, now and next time: an old snapshot
-- keeps the earlier ones in the index.
CREATE OR REPLACE FUNCTION @schema@.link_lines(fence bigint, INOUT first_id bigint, OUT must_wait boolean)
LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    unlinked record;
    first_waiting bigint;
BEGIN
    FOR unlinked IN SELECT id, follows FROM @schema@.inbox WHERE follows IS NOT NULL AND -id <= -first_id LOOP
        PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
        UPDATE @schema@.inbox SET next = unlinked.id
        WHERE id = (SELECT id FROM @schema@.inbox WHERE id = unlinked.follows FOR UPDATE SKIP LOCKED);
        IF FOUND THEN
            UPDATE @schema@.inbox SET follows = NULL WHERE id = unlinked.id;
        ELSIF (SELECT true FROM @schema@.inbox WHERE id = unlinked.follows) THEN
            first_waiting := least(first_waiting, unlinked.id);
        ELSE
            UPDATE @schema@.inbox SET follows = NULL, run_at = clock_timestamp() WHERE id = unlinked.id;
        END IF;
        first_id := greatest(first_id, unlinked.id);
    END LOOP;
    must_wait := first_waiting IS NOT NULL;
    first_id := coalesce(first_waiting, first_id);
END $$;

-- Counts the messages that are due, among the next `max_rows` rows. `last_id` is NULL at the end of the table.
CREATE OR REPLACE FUNCTION @schema@.count_inbox(after_id bigint, max_rows integer, OUT due bigint, OUT last_id bigint)
LANGUAGE plpgsql STABLE @indexes_only@ @brief_waits@ AS $$
BEGIN
    SELECT count(*) FILTER (WHERE NOT dead AND coalesce(due_at, run_at, received_at) <= now()),
        CASE WHEN count(*) = max_rows THEN max(id) END
    INTO due, last_id
    FROM (SELECT id, dead, due_at, run_at, received_at FROM @schema@.inbox WHERE id > after_id ORDER BY id LIMIT max_rows) i;
END $$;
