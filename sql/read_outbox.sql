-- How the active relay reads the outbox. docs/architecture.md explains the cursor and the snapshot.
--
-- These return `outgoing` rows. Their `route` is what the relay does with the row: 's'end it, 'p'ark
-- it, or 'd'rop it. An 'e' is no message, but the place where those that are ready end.

CREATE OR REPLACE FUNCTION @schema@.in_stream(key text, only_key text, skip_keys text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN only_key IS NULL THEN key IS NULL OR key <> ALL (skip_keys) ELSE key = only_key END;

-- Roughly the memory that a message takes once read. Headers may be stored compressed, so long
-- ones are measured as text.
CREATE OR REPLACE FUNCTION @schema@.weight(payload bytea, headers jsonb) RETURNS integer LANGUAGE sql STABLE
RETURN octet_length(payload)
    + CASE WHEN headers IS NULL THEN 0 ELSE 8 * octet_length(headers::text) END;

-- In order, under one limit: what has committed behind the cursor since the snapshot `seen`, then
-- what lies ahead of it. Immediate and delayed messages have a cursor each.
CREATE OR REPLACE FUNCTION @schema@.read_page(
    delayed boolean, after_due timestamptz, after_position bigint, seen pg_snapshot,
    only_key text, skip_keys text[], max_rows integer, max_bytes bigint
) RETURNS SETOF @schema@.outgoing LANGUAGE plpgsql STABLE @indexes_only@ AS $$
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
        SELECT 'e', due, m.position, created_at, false, '', NULL, '', '', NULL, NULL, NULL::jsonb, NULL::jsonb, 0,
            ''::bytea
        FROM @schema@.message m WHERE (due, m.position) > (after_due, after_position) AND due <= last_due
        ORDER BY due DESC, m.position DESC LIMIT 1;
    END IF;
END $$;

-- A cheap look for a quiet relay: whether anything may have become ready since the snapshot `seen`.
CREATE OR REPLACE FUNCTION @schema@.may_have_more(
    seen pg_snapshot, after_due timestamptz, after_position bigint, server_started timestamptz
) RETURNS boolean LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN server_started <> pg_postmaster_start_time()
        OR EXISTS (SELECT FROM @schema@.message WHERE xact >= pg_snapshot_xmax(seen))
        OR EXISTS (SELECT FROM @schema@.message
            WHERE (due, position) > (after_due, after_position) AND due <= statement_timestamp())
        OR EXISTS (SELECT FROM @schema@.parked WHERE retry_at <= statement_timestamp())
        OR EXISTS (SELECT FROM pg_snapshot_xip(seen) x WHERE pg_visible_in_snapshot(x, pg_current_snapshot()));
END $$;

-- Parked rows that are due and not `in_hand`. A row that has yet to fail brings some followers.
CREATE OR REPLACE FUNCTION @schema@.read_parked(in_hand bigint[], max_rows integer, max_bytes bigint)
RETURNS SETOF @schema@.outgoing LANGUAGE plpgsql STABLE @indexes_only@ AS $$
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
