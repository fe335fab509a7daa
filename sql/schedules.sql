-- Recurring messages. The relay reads their cron expressions: see outbox-core/src/schedules.rs.
--
-- A tick's message and its schedule's next time commit together, under the schedule's row lock. So each tick is
-- sent once, whichever relay is active.

-- The one way in. Saving a schedule with the times that it has already changes only its message.
CREATE OR REPLACE FUNCTION @schema@.put_schedule(
    name text, cron text, time_zone text, routing_key text, payload bytea, content_type text, exchange text,
    ordering_key text, headers jsonb, properties jsonb, mandatory boolean
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.check_name('cron', cron), @schema@.check_name('time_zone', time_zone);
    IF (octet_length(name) BETWEEN 1 AND 200) IS NOT TRUE THEN
        PERFORM @schema@.reject('name', 'must have 1 to 200 bytes');
    ELSIF cron !~ E'^\\s*(@\\w+|\\S+(\\s+\\S+){4,5})\\s*$' THEN
        PERFORM @schema@.reject('cron', 'needs five fields, from the minute to the day of the week, as in 30 2 * * *');
    END IF;
    -- The message must pass the checks of a send. So send it, and take that back.
    BEGIN
        PERFORM now() AT TIME ZONE btrim(time_zone), @schema@.put(routing_key, payload, content_type, exchange,
            ordering_key, headers, properties, NULL, NULL, mandatory);
        RAISE SQLSTATE 'OB000';
    EXCEPTION WHEN SQLSTATE 'OB000' THEN
        NULL;
    END;
    INSERT INTO @schema@.recurring AS r (name, cron, time_zone, since, look_at, mandatory, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload)
    VALUES (name, btrim(cron), btrim(time_zone), clock_timestamp(), now(), coalesce(mandatory, true), exchange,
        routing_key, ordering_key, content_type, @schema@.in_context(nullif(headers, 'null')), properties, payload)
    ON CONFLICT ON CONSTRAINT recurring_pkey DO UPDATE
    SET since = CASE
            WHEN (r.cron, r.time_zone) = (excluded.cron, excluded.time_zone) THEN r.since
            -- A tick that is due and has not fired stays owed, if the new times have it too.
            ELSE greatest(r.since, least(excluded.since, r.look_at - interval '1 microsecond')) END,
        look_at = least(r.look_at, excluded.look_at), cron = excluded.cron, time_zone = excluded.time_zone,
        mandatory = excluded.mandatory, exchange = excluded.exchange, routing_key = excluded.routing_key,
        ordering_key = excluded.ordering_key, content_type = excluded.content_type, headers = excluded.headers,
        properties = excluded.properties, payload = excluded.payload;
END $$;

CREATE OR REPLACE FUNCTION @schema@.schedule(
    name text, cron text, time_zone text, routing_key text, payload jsonb DEFAULT '{}',
    exchange text DEFAULT 'outbox.events', ordering_key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    properties jsonb DEFAULT NULL, mandatory boolean DEFAULT true
) RETURNS void LANGUAGE sql AS $$
    SELECT @schema@.put_schedule(name, cron, time_zone, routing_key, convert_to(payload::text, 'UTF8'),
        'application/json', exchange, ordering_key, headers, properties, mandatory)
$$;

-- Returns whether there was such a schedule.
CREATE OR REPLACE FUNCTION @schema@.unschedule(name text) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    DELETE FROM @schema@.recurring r WHERE r.name = unschedule.name;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION @schema@.lock_due_schedules(moment timestamptz, max_rows integer)
RETURNS SETOF @schema@.recurring LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
BEGIN
    RETURN QUERY SELECT * FROM @schema@.recurring WHERE look_at <= moment
    ORDER BY look_at LIMIT max_rows FOR UPDATE SKIP LOCKED;
END $$;

CREATE OR REPLACE FUNCTION @schema@.next_schedule_look() RETURNS timestamptz
LANGUAGE plpgsql STABLE @indexes_only@ @brief_waits@ AS $$
BEGIN
    RETURN (SELECT min(look_at) FROM @schema@.recurring);
END $$;

-- A schedule that cannot fire keeps its tick, and is tried again later. `troubles` reports it.
CREATE OR REPLACE FUNCTION @schema@.fail_schedule(the_name text, why text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.recurring SET error = left(why, 500), look_at = clock_timestamp() + interval '10 seconds'
    WHERE name = the_name;
END $$;

-- Sends a locked schedule's message if it has a `tick`, and records that nothing is owed up to `moment`.
CREATE OR REPLACE FUNCTION @schema@.advance_schedule(
    the_name text, tick timestamptz, moment timestamptz, next_tick timestamptz
) RETURNS void LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    r @schema@.recurring;
    tick_text text := to_char(tick AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"');
BEGIN
    UPDATE @schema@.recurring SET since = greatest(since, moment), look_at = next_tick, error = NULL
    WHERE name = the_name RETURNING * INTO r;
    IF tick IS NOT NULL THEN
        PERFORM @schema@.replace_context(NULL), @schema@.put(r.routing_key, r.payload, r.content_type, r.exchange,
            r.ordering_key, coalesce(r.headers, '{}') || jsonb_build_object('outbox-tick', tick_text), r.properties,
            NULL, r.name || '@' || tick_text, r.mandatory);
    END IF;
EXCEPTION WHEN invalid_parameter_value THEN
    PERFORM @schema@.fail_schedule(the_name, SQLERRM);
END $$;
