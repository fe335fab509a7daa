-- How the relay reads the outbox and records what the broker said. Only the active relay calls these.

-- Messages that have failed, and those behind them on the same key.
CREATE TABLE @schema@.parked (
    LIKE @schema@.message,
    turn     bigint NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    error    text,
    -- Set only on the first row of a key, while it is not a dead letter.
    retry_at timestamptz,
    -- A dead letter leaves its row here to hold its place. The relay removes a discarded one.
    state    text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'dead', 'discarded')),
    PRIMARY KEY (position)
);
CREATE SEQUENCE @schema@.parked_turn OWNED BY @schema@.parked.turn;
CREATE INDEX parked_line ON @schema@.parked (ordering_key, turn) WHERE ordering_key IS NOT NULL;
CREATE INDEX parked_retry ON @schema@.parked (retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX parked_pending ON @schema@.parked (created_at) WHERE state = 'pending';

-- The keys that have parked rows. Asking @schema@.parked would wade through its deleted ones.
CREATE TABLE @schema@.blocked_key (ordering_key text PRIMARY KEY);

-- `route` is what the relay does with the row: 's'end it, 'p'ark it, or 'd'rop it. An 'e' is no
-- message, but the place where those that are ready end.
CREATE TYPE @schema@.outgoing AS (
    route text, due timestamptz, position bigint, created_at timestamptz, mandatory boolean, message_id text,
    name text, exchange text, routing_key text, ordering_key text, content_type text, headers jsonb,
    properties jsonb, size integer, payload bytea
);

-- In order, under one limit: what has committed behind the cursor since the snapshot `seen`, then
-- what lies ahead of it. Immediate and delayed messages have a cursor each.
CREATE FUNCTION @schema@.read_page(
    delayed boolean, after_due timestamptz, after_position bigint, seen pg_snapshot,
    only_key text, skip_keys text[], max_rows integer, max_bytes bigint
) RETURNS SETOF @schema@.outgoing LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_due timestamptz := CASE WHEN delayed THEN statement_timestamp() ELSE '-infinity' END;
    present pg_snapshot := pg_current_snapshot();
BEGIN
    -- Until a delayed message has been read, none can be behind the cursor.
    IF delayed AND after_due = '-infinity' THEN
        PERFORM FROM @schema@.message m WHERE due > '-infinity' AND due <= last_due ORDER BY due LIMIT 1;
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
            ordering_key IS NOT NULL AND (SELECT true FROM @schema@.blocked_key LIMIT 1) IS NOT NULL AND EXISTS (
                SELECT FROM @schema@.blocked_key b WHERE b.ordering_key = m.ordering_key OFFSET 0) AS blocked
        FROM (
            SELECT *, @schema@.weight(payload, headers) AS size FROM (
                (SELECT late.* FROM (
                    SELECT pg_snapshot_xmax(seen), pg_snapshot_xmax(present) WHERE seen IS NOT NULL
                    UNION ALL
                    SELECT x, (x::text::bigint + 1)::text::xid8 FROM pg_snapshot_xip(seen) x
                    WHERE pg_visible_in_snapshot(x, present)
                 ) ended (low, high),
                 LATERAL (SELECT * FROM @schema@.message WHERE xact >= low AND xact < high OFFSET 0) late
                 WHERE (due, late.position) <= (after_due, after_position) AND (due > '-infinity') = delayed
                   AND @schema@.in_stream(ordering_key, only_key, skip_keys)
                 ORDER BY due, late.position LIMIT max_rows)
                UNION ALL
                (SELECT * FROM @schema@.message ahead
                 WHERE (due, ahead.position) > (after_due, after_position) AND due <= last_due
                   AND @schema@.in_stream(ordering_key, only_key, skip_keys)
                 ORDER BY due, ahead.position LIMIT max_rows)
            ) either ORDER BY due, either.position LIMIT max_rows
        ) m
    ) page
    WHERE total - size < max_bytes;
    -- Otherwise a cursor with only skipped rows ahead would pass over them on every read.
    IF cardinality(skip_keys) > 0 THEN
        RETURN QUERY
        SELECT 'e', due, m.position, created_at, false, '', NULL, '', '', NULL, NULL, NULL::jsonb, NULL::jsonb, 0, ''::bytea
        FROM @schema@.message m WHERE (due, m.position) > (after_due, after_position) AND due <= last_due
        ORDER BY due DESC, m.position DESC LIMIT 1;
    END IF;
END $$;

-- A cheap look for a quiet relay: whether anything may have become ready since the snapshot `seen`.
CREATE FUNCTION @schema@.may_have_more(seen pg_snapshot, after_due timestamptz, after_position bigint, server_started timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN server_started <> pg_postmaster_start_time()
        OR EXISTS (SELECT FROM @schema@.message WHERE xact >= pg_snapshot_xmax(seen))
        OR EXISTS (SELECT FROM @schema@.message WHERE (due, position) > (after_due, after_position) AND due <= statement_timestamp())
        OR EXISTS (SELECT FROM @schema@.parked WHERE retry_at <= statement_timestamp())
        OR EXISTS (SELECT FROM pg_snapshot_xip(seen) x WHERE pg_visible_in_snapshot(x, pg_current_snapshot()));
END $$;

CREATE FUNCTION @schema@.in_stream(key text, only_key text, skip_keys text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN only_key IS NULL THEN key IS NULL OR key <> ALL (skip_keys) ELSE key = only_key END;

-- Roughly the memory that a message takes once read. Headers may be stored compressed, so long
-- ones are measured as text.
CREATE FUNCTION @schema@.weight(payload bytea, headers jsonb) RETURNS integer LANGUAGE sql STABLE
RETURN octet_length(payload)
    + CASE WHEN headers IS NULL THEN 0 ELSE 8 * octet_length(headers::text) END;

-- Parked rows that are due and not `in_hand`. A row that has yet to fail brings some followers.
CREATE FUNCTION @schema@.read_parked(in_hand bigint[], max_rows integer, max_bytes bigint)
RETURNS SETOF @schema@.outgoing LANGUAGE plpgsql STABLE AS $$
DECLARE
    head @schema@.parked;
    p @schema@.parked;
    size integer;
BEGIN
    FOR head IN
        SELECT * FROM @schema@.parked due
        WHERE retry_at <= statement_timestamp() AND due.position NOT IN (SELECT unnest(in_hand)) ORDER BY retry_at
    LOOP
        FOR p IN
            SELECT head.* UNION ALL
            (SELECT * FROM @schema@.parked WHERE ordering_key = head.ordering_key AND turn > head.turn
             ORDER BY turn LIMIT CASE head.attempts WHEN 0 THEN 63 ELSE 0 END)
        LOOP
            size := @schema@.weight(p.payload, p.headers);
            RETURN NEXT (CASE p.state WHEN 'discarded' THEN 'd' ELSE 's' END, p.due, p.position, p.created_at,
                p.mandatory, p.message_id, p.name, p.exchange, p.routing_key, p.ordering_key, p.content_type,
                p.headers, p.properties, size, p.payload)::@schema@.outgoing;
            max_rows := max_rows - 1;
            max_bytes := max_bytes - size;
            IF max_rows <= 0 OR max_bytes <= 0 THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- Deletes confirmed messages. The commit need not wait for the disk: losing it only sends them again.
CREATE FUNCTION @schema@.remove_sent(fence bigint, dues timestamptz[], positions bigint[], created timestamptz[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
    DELETE FROM @schema@.message WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM @schema@.message m
                WHERE m.due = sent.due AND m.position = sent.position AND m.created_at = sent.created_at)
        FROM unnest(dues, positions, created) sent (due, position, created_at)));
END $$;

-- Moves messages to the end of their keys' lines, in the order given.
CREATE FUNCTION @schema@.park(fence bigint, dues timestamptz[], positions bigint[], created timestamptz[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.message;
BEGIN
    PERFORM @schema@.check_fence(fence), set_config('synchronous_commit', 'off', true);
    FOR i IN 1 .. cardinality(positions) LOOP
        DELETE FROM @schema@.message
        WHERE due = dues[i] AND position = positions[i] AND created_at = created[i] RETURNING * INTO m;
        CONTINUE WHEN NOT FOUND;
        IF m.ordering_key IS NOT NULL THEN
            INSERT INTO @schema@.blocked_key VALUES (m.ordering_key) ON CONFLICT DO NOTHING;
        END IF;
        INSERT INTO @schema@.parked SELECT m.*, nextval('@schema@.parked_turn'), 0, NULL, CASE WHEN FOUND THEN now() END;
    END LOOP;
END $$;

-- Deletes parked rows that are done with, and gives the next of each key its turn.
CREATE FUNCTION @schema@.remove_parked(fence bigint, positions bigint[], created timestamptz[])
RETURNS void LANGUAGE plpgsql AS $$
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
            SELECT p.position FROM @schema@.parked p WHERE ordering_key = key AND turn > its_turn ORDER BY turn LIMIT 1);
        IF NOT FOUND THEN
            DELETE FROM @schema@.blocked_key WHERE ordering_key = key;
        END IF;
    END LOOP;
END $$;

-- Counts an attempt against each of these parked rows.
CREATE FUNCTION @schema@.fail_parked(fence bigint, positions bigint[], created timestamptz[], reasons text[], errors text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    me @schema@.service := (SELECT s FROM @schema@.service s);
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
        CONTINUE WHEN NOT FOUND OR p.attempts < me.max_attempts;
        IF p.properties ? 'saga_command' THEN
            DELETE FROM @schema@.parked WHERE position = p.position;
            PERFORM @schema@.tell_saga(p.properties ->> 'correlation_id', 'failed', NULL,
                convert_to(failed.reason || ': ' || failed.error, 'UTF8'));
        ELSE
            PERFORM @schema@.bury_parked(p, failed.reason);
        END IF;
    END LOOP;
END $$;

-- A plain consumer's queue gave this message up. It goes back after a backoff, or is a dead letter.
CREATE FUNCTION @schema@.take_back(
    queue text, reason text, message_id text, name text, content_type text, headers jsonb, properties jsonb, payload bytea
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    tries integer := coalesce(substring(headers ->> 'outbox-attempt' FROM '^[0-9]{1,9}$')::integer, 0) + 1;
    again boolean := reason = 'rejected' AND tries < (SELECT max_attempts FROM @schema@.service);
    m @schema@.message;
    p @schema@.parked;
BEGIN
    INSERT INTO @schema@.message (due, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
    VALUES (clock_timestamp() + @schema@.backoff(tries), coalesce(message_id, gen_random_uuid()::text), name, '', queue,
        content_type, headers || jsonb_build_object('outbox-attempt', tries), properties, payload)
    RETURNING * INTO m;
    IF NOT again THEN
        DELETE FROM @schema@.message WHERE due = m.due AND position = m.position;
        -- A replay starts counting afresh.
        m.headers := m.headers || '{"outbox-attempt": 0}';
        INSERT INTO @schema@.parked
        SELECT m.*, nextval('@schema@.parked_turn'), tries, format('the queue %s gave it up: %s', queue, reason)
        RETURNING * INTO p;
        PERFORM @schema@.bury_parked(p, reason);
    END IF;
END $$;
