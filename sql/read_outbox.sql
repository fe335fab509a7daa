-- How the active relay reads the outbox. docs/architecture.md explains the cursor and the snapshot.
--
-- These return `outgoing` rows. Their `route` is what the relay does with the row: 's'end it, 'p'ark
-- it, or 'd'rop it. An 'l' is sent too, but is so large that its payload is left out until its turn.
-- Two more routes are no messages, and keep each statement's work bounded:
--
--   'e'  the read ended just before this row, since it had passed over too many rows of other keys
--   'r'  too many rows are new to look at each of them, so read again from the start

CREATE OR REPLACE FUNCTION @schema@.in_stream(key text, only_key text, skip_keys text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN only_key IS NULL THEN key IS NULL OR key <> ALL (skip_keys) ELSE key = only_key END;

-- Roughly the memory that a message takes once read. Headers may be stored compressed, so long
-- ones are measured as text.
CREATE OR REPLACE FUNCTION @schema@.weight(payload bytea, headers jsonb) RETURNS integer LANGUAGE sql STABLE
RETURN octet_length(payload)
    + CASE WHEN headers IS NULL THEN 0 ELSE 8 * octet_length(headers::text) END;

CREATE OR REPLACE FUNCTION @schema@.is_large(payload bytea) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN octet_length(payload) > 2097152;

-- A large message's payload, in order. libpq would keep a buffer as large as the largest row.
CREATE OR REPLACE FUNCTION @schema@.read_payload(is_parked boolean, its_due timestamptz, its_position bigint, created timestamptz)
RETURNS SETOF bytea LANGUAGE plpgsql STABLE @indexes_only@ @brief_waits@ AS $$
DECLARE
    piece CONSTANT integer := 100000;
    -- The concatenation decompresses it, once.
    whole bytea := ''::bytea || CASE WHEN is_parked
        THEN (SELECT payload FROM @schema@.parked WHERE position = its_position AND (created_at = created) IS TRUE)
        ELSE (SELECT payload FROM @schema@.message WHERE due = its_due AND position = its_position AND created_at = created)
    END;
BEGIN
    RETURN QUERY SELECT substring(whole FROM first FOR piece) FROM generate_series(1, octet_length(whole), piece) first;
END $$;

-- Reads two lists, the immediate messages and then the delayed ones that are due by `until`. Each list has
-- its own cursor and its own limit. In order, it has what has committed behind the cursor since the snapshot
-- `seen`, and then what lies ahead of the cursor.
CREATE OR REPLACE FUNCTION @schema@.read_page(
    after_dues timestamptz[], after_positions bigint[], limits integer[], max_bytes bigint, seen pg_snapshot,
    until timestamptz, only_key text DEFAULT NULL, skip_keys text[] DEFAULT '{}'
) RETURNS SETOF @schema@.outgoing LANGUAGE plpgsql STABLE @indexes_only@ @brief_waits@ AS $$
DECLARE
    most_new CONSTANT integer := 100000;
    most_passed CONSTANT integer := 20000;
    present pg_snapshot := pg_current_snapshot();
    has_all_keys boolean := only_key IS NULL AND cardinality(skip_keys) = 0;
    new_rows integer;
    late_rows tid[];
    after_due timestamptz;
    after_position bigint;
    last_due timestamptz;
    max_rows integer;
BEGIN
    SELECT count(*), array_agg(ctid) FILTER (WHERE @schema@.in_stream(ordering_key, only_key, skip_keys) AND CASE due
            WHEN '-infinity' THEN new.position <= after_positions[1]
            ELSE (due, new.position) <= (after_dues[2], after_positions[2]) AND due <= until END)
    INTO new_rows, late_rows
    FROM (
        SELECT committed.* FROM (
            SELECT pg_snapshot_xmax(seen), pg_snapshot_xmax(present) WHERE seen IS NOT NULL
            UNION ALL
            SELECT x, (x::text::bigint + 1)::text::xid8 FROM pg_snapshot_xip(seen) x
            WHERE pg_visible_in_snapshot(x, present)
        ) ended (low, high), LATERAL (
            SELECT ctid, due, m.position, ordering_key FROM @schema@.message m
            WHERE xact >= low AND xact < high OFFSET 0) committed
        LIMIT most_new) new;
    IF new_rows = most_new THEN
        RETURN NEXT ('r', until, 0, until, false, '', NULL, '', '', NULL, NULL, NULL, NULL, 0, '')::@schema@.outgoing;
        RETURN;
    END IF;

    FOR list IN 1 .. 2 LOOP
        after_due := after_dues[list];
        after_position := after_positions[list];
        last_due := CASE list WHEN 1 THEN '-infinity' ELSE until END;
        max_rows := limits[list];
        RETURN QUERY
        SELECT CASE WHEN is_end THEN 'e' WHEN blocked THEN 'p' WHEN @schema@.is_large(payload) THEN 'l' ELSE 's' END,
            due, page.position, created_at, mandatory, message_id, name, exchange, routing_key, ordering_key,
            content_type, headers, properties, size,
            CASE WHEN is_end OR blocked OR @schema@.is_large(payload) THEN '' ELSE payload END
        FROM (
            SELECT m.*, sum(size) OVER (ORDER BY due, m.position ROWS UNBOUNDED PRECEDING) AS total,
                ordering_key IS NOT NULL AND (SELECT true FROM @schema@.blocked_key LIMIT 1) IS NOT NULL AND EXISTS (
                    SELECT FROM @schema@.blocked_key b WHERE b.ordering_key = m.ordering_key OFFSET 0) AS blocked
            FROM (
                SELECT *, @schema@.weight(payload, headers) AS size FROM (
                    (SELECT *, false AS is_end FROM @schema@.message late
                     WHERE ctid = ANY (late_rows) AND (due > '-infinity') = (list = 2)
                     ORDER BY (due, late.position) LIMIT max_rows)
                    UNION ALL
                    (SELECT *, false FROM @schema@.message ahead
                     WHERE has_all_keys AND (due, ahead.position) > (after_due, after_position) AND due <= last_due
                     ORDER BY due, ahead.position LIMIT max_rows)
                    UNION ALL
                    (SELECT * FROM (
                        SELECT *, row_number() OVER (ORDER BY due, ahead.position ROWS UNBOUNDED PRECEDING)
                            = most_passed AS is_end
                        FROM @schema@.message ahead
                        WHERE NOT has_all_keys AND (due, ahead.position) > (after_due, after_position)
                          AND due <= last_due
                        ORDER BY due, ahead.position LIMIT most_passed) passed
                     WHERE is_end OR @schema@.in_stream(ordering_key, only_key, skip_keys) LIMIT max_rows)
                ) any_source ORDER BY due, any_source.position LIMIT max_rows
            ) m
        ) page
        WHERE total - size < max_bytes;
    END LOOP;
END $$;

-- A cheap look for a quiet relay: when a read will be worth making, unless another transaction ends before then.
-- It looks only a second ahead, since the rows that it passes over may be many and uncommitted.
CREATE OR REPLACE FUNCTION @schema@.next_read_at(seen pg_snapshot, after_due timestamptz, after_position bigint)
RETURNS timestamptz LANGUAGE plpgsql STABLE @indexes_only@ @brief_waits@ AS $$
DECLARE
    horizon timestamptz := statement_timestamp() + interval '1 second';
BEGIN
    RETURN CASE
        WHEN EXISTS (SELECT FROM @schema@.message
                WHERE xact >= pg_snapshot_xmax(seen) AND xact < pg_snapshot_xmax(pg_current_snapshot()))
            OR EXISTS (SELECT FROM pg_snapshot_xip(seen) x WHERE pg_visible_in_snapshot(x, pg_current_snapshot()))
        THEN '-infinity'
        ELSE least(horizon,
            (SELECT due FROM @schema@.message WHERE (due, position) > (after_due, after_position) AND due <= horizon
             ORDER BY due, position LIMIT 1),
            (SELECT retry_at FROM @schema@.parked WHERE retry_at <= horizon ORDER BY retry_at LIMIT 1)) END;
END $$;

-- Parked rows that are due and not `in_hand`. A row that has yet to fail brings some followers.
CREATE OR REPLACE FUNCTION @schema@.read_parked(in_hand bigint[], max_rows integer, max_bytes bigint)
RETURNS SETOF @schema@.outgoing LANGUAGE plpgsql STABLE @indexes_only@ @brief_waits@ AS $$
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
            RETURN NEXT (
                CASE WHEN p.state = 'discarded' THEN 'd' WHEN @schema@.is_large(p.payload) THEN 'l' ELSE 's' END,
                p.due, p.position, p.created_at, p.mandatory, p.message_id, p.name, p.exchange, p.routing_key,
                p.ordering_key, p.content_type, p.headers, p.properties, size,
                CASE WHEN @schema@.is_large(p.payload) THEN '' ELSE p.payload END)::@schema@.outgoing;
            max_rows := max_rows - 1;
            max_bytes := max_bytes - size;
            IF max_rows <= 0 OR max_bytes <= 0 THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;
