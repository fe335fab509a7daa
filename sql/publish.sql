-- How the active relay records what the broker said.
--
-- A message that the broker confirms is deleted. One that fails moves to the table `parked`, and
-- the later messages of its key follow it there.

-- Deletes confirmed messages. The commit need not wait for the disk: losing it only sends them again.
CREATE OR REPLACE FUNCTION @schema@.remove_sent(
    fence bigint, dues timestamptz[], positions bigint[], created timestamptz[]
) RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
BEGIN
    PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
    DELETE FROM @schema@.message WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM @schema@.message m
                WHERE m.due = sent.due AND m.position = sent.position AND m.created_at = sent.created_at)
        FROM unnest(dues, positions, created) sent (due, position, created_at)));
END $$;

-- Moves messages to the end of their keys' lines, in the order given.
CREATE OR REPLACE FUNCTION @schema@.park(fence bigint, dues timestamptz[], positions bigint[], created timestamptz[])
RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    m @schema@.message;
    is_first_of_key boolean;
BEGIN
    PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
    FOR i IN 1 .. cardinality(positions) LOOP
        DELETE FROM @schema@.message
        WHERE due = dues[i] AND position = positions[i] AND created_at = created[i] RETURNING * INTO m;
        CONTINUE WHEN NOT FOUND;
        is_first_of_key := true;
        IF m.ordering_key IS NOT NULL THEN
            INSERT INTO @schema@.blocked_key (ordering_key) VALUES (m.ordering_key) ON CONFLICT DO NOTHING;
            is_first_of_key := FOUND;
        END IF;
        PERFORM @schema@.insert_parked(m, retry_at => CASE WHEN is_first_of_key THEN now() END);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION @schema@.insert_parked(
    m @schema@.message, retry_at timestamptz DEFAULT NULL, attempts integer DEFAULT 0, error text DEFAULT NULL
) RETURNS @schema@.parked LANGUAGE plpgsql AS $$
DECLARE
    p @schema@.parked;
BEGIN
    -- A sequence that was behind may have issued this position twice. See repair_sequences.
    IF (SELECT true FROM @schema@.parked WHERE position = m.position) THEN
        m.position := nextval('@schema@.message_position_seq');
    END IF;
    INSERT INTO @schema@.parked (due, position, xact, created_at, mandatory, message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload, turn, attempts, error, retry_at)
    VALUES (m.due, m.position, m.xact, m.created_at, m.mandatory, m.message_id, m.name, m.exchange, m.routing_key,
        m.ordering_key, m.content_type, m.headers, m.properties, m.payload, nextval('@schema@.parked_turn'),
        attempts, error, retry_at)
    RETURNING * INTO p;
    RETURN p;
END $$;

-- Deletes parked rows that are done with, and gives the next of each key its turn.
CREATE OR REPLACE FUNCTION @schema@.remove_parked(fence bigint, positions bigint[], created timestamptz[])
RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    key text;
    its_turn bigint;
BEGIN
    PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
    FOR i IN 1 .. cardinality(positions) LOOP
        DELETE FROM @schema@.parked WHERE position = positions[i] AND (created_at = created[i]) IS TRUE
        RETURNING ordering_key, turn INTO key, its_turn;
        CONTINUE WHEN key IS NULL;
        UPDATE @schema@.parked SET retry_at = now() WHERE position = (
            SELECT p.position FROM @schema@.parked p WHERE ordering_key = key AND turn > its_turn
            ORDER BY turn LIMIT 1);
        IF NOT FOUND THEN
            DELETE FROM @schema@.blocked_key WHERE ordering_key = key;
        END IF;
    END LOOP;
END $$;

-- Counts an attempt against each of these parked rows.
CREATE OR REPLACE FUNCTION @schema@.fail_parked(
    fence bigint, positions bigint[], created timestamptz[], reasons text[], errors text[]
) RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    allowed integer := (SELECT max_attempts FROM @schema@.service);
    failed record;
    p @schema@.parked;
BEGIN
    PERFORM @schema@.check_fence(fence);
    FOR failed IN
        SELECT * FROM unnest(positions, created, reasons, errors) f (position, created_at, reason, error)
    LOOP
        UPDATE @schema@.parked
        SET attempts = attempts + 1, error = failed.error, retry_at = clock_timestamp() + @schema@.backoff(attempts + 1)
        WHERE position = failed.position AND (created_at = failed.created_at) IS TRUE RETURNING * INTO p;
        CONTINUE WHEN NOT FOUND;
        IF p.properties ? 'plain_reply' AND failed.reason = 'unroutable' THEN
            PERFORM @schema@.readdress_reply(p);
        ELSIF p.attempts >= allowed AND p.properties ? 'saga_command' THEN
            DELETE FROM @schema@.parked WHERE position = p.position;
            PERFORM @schema@.post_reply(@schema@.parse_call(p.properties ->> 'correlation_id'), 'failed',
                convert_to(failed.reason || ': ' || failed.error, 'UTF8'));
        ELSIF p.attempts >= allowed THEN
            PERFORM @schema@.move_to_dead_letters(p, failed.reason);
        END IF;
    END LOOP;
END $$;

-- Puts off parked rows that the broker does not confirm. That is an outage of their queue, so it uses no
-- attempt. The wait grows with their age, so that a large backlog is not read again and again.
CREATE OR REPLACE FUNCTION @schema@.put_off_parked(fence bigint, positions bigint[], created timestamptz[], why text)
RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
BEGIN
    PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
    UPDATE @schema@.parked p
    SET error = why,
        retry_at = now() + least(greatest((now() - greatest(p.created_at, due)) / 4, '1 second'), '5 minutes')
    FROM unnest(positions, created) late (position, created_at)
    WHERE p.position = ANY (ARRAY[late.position]) AND (p.created_at = late.created_at AND retry_at IS NOT NULL) IS TRUE;
END $$;

-- No queue has the name in a request's `reply_to`. Spring AMQP writes it as `exchange/routing key`,
-- so try that next. Otherwise the client has gone, and its queue with it.
CREATE OR REPLACE FUNCTION @schema@.readdress_reply(p @schema@.parked) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    address text[] := regexp_match(p.routing_key, '^(?:[a-z]+://)?([^/]*)/(.*)$');
BEGIN
    IF p.exchange = '' AND address IS NOT NULL THEN
        UPDATE @schema@.parked
        SET exchange = address[1], routing_key = address[2], attempts = 0, error = NULL, retry_at = now()
        WHERE position = p.position;
    ELSE
        DELETE FROM @schema@.parked WHERE position = p.position;
        PERFORM @schema@.count_dropped('unroutable_reply', 1);
    END IF;
END $$;

-- A plain consumer's queue gave this message up. It goes back after a backoff, or is a dead letter.
CREATE OR REPLACE FUNCTION @schema@.take_back(
    queue text, reason text, message_id text, name text, content_type text, headers jsonb, properties jsonb,
    payload bytea
) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    tries integer := coalesce(substring(headers ->> 'outbox-attempt' FROM '^[0-9]{1,9}$')::integer, 0) + 1;
    again boolean := reason = 'rejected' AND tries < (SELECT max_attempts FROM @schema@.service);
    m @schema@.message;
BEGIN
    INSERT INTO @schema@.message (due, message_id, name, exchange, routing_key, content_type, headers, properties,
        payload)
    VALUES (clock_timestamp() + @schema@.backoff(tries), coalesce(message_id, gen_random_uuid()::text), name, '', queue,
        content_type, headers || jsonb_build_object('outbox-attempt', tries), properties, payload)
    RETURNING * INTO m;
    IF NOT again THEN
        DELETE FROM @schema@.message WHERE due = m.due AND position = m.position;
        -- A replay starts counting afresh.
        m.headers := m.headers || '{"outbox-attempt": 0}';
        PERFORM @schema@.move_to_dead_letters(
            @schema@.insert_parked(m, attempts => tries, error => format('the queue %s gave it up: %s', queue, reason)),
            reason);
    END IF;
END $$;
