-- The outbox, and the functions that write to it.

-- A row is pending until the relay deletes it. Writers pay for every index here, so whatever needs
-- more (retries, blocked keys) moves to @schema@.parked.
CREATE TABLE @schema@.message (
    due          timestamptz NOT NULL DEFAULT '-infinity',
    -- The sequence must keep CACHE 1: positions are the order of enqueueing.
    position     bigint GENERATED ALWAYS AS IDENTITY,
    -- Finds commits that came after the relay had read past their position.
    xact         xid8 NOT NULL DEFAULT pg_current_xact_id(),
    -- With `position`, the row's identity: a promoted standby can issue a position again.
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    mandatory    boolean NOT NULL DEFAULT true,
    message_id   text NOT NULL DEFAULT gen_random_uuid(),
    name         text,
    exchange     text NOT NULL,
    routing_key  text NOT NULL,
    ordering_key text,
    content_type text,
    headers      jsonb,
    properties   jsonb,
    payload      bytea NOT NULL,
    PRIMARY KEY (due, position)
);
CREATE INDEX message_xact ON @schema@.message (xact);

CREATE FUNCTION @schema@.check_payload(payload bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most integer := (SELECT max_payload FROM @schema@.service);
BEGIN
    IF payload IS NULL THEN
        PERFORM @schema@.reject('payload', 'is NULL: pass '''' for an empty body');
    ELSIF octet_length(payload) > most THEN
        PERFORM @schema@.reject('payload', format(
            'has %s bytes, over the limit of %s: send a reference to the data, or raise OUTBOX_MAX_PAYLOAD',
            octet_length(payload), most));
    END IF;
END $$;

-- AMQP's encoding can be three times the JSON's size, and must fit in one frame of 128 KiB.
CREATE FUNCTION @schema@.check_headers(headers jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        PERFORM @schema@.reject('headers', 'must be a JSON object, such as {"tenant": "acme"}');
    ELSIF headers @? 'strict $.**{9}' THEN
        PERFORM @schema@.reject('headers', 'nest more than 8 deep: move that data to the payload');
    ELSIF octet_length(headers::text) > 32768 THEN
        PERFORM @schema@.reject('headers', 'take more than 32 KiB as JSON: move that data to the payload');
    ELSIF headers @? 'strict $.** ? (@.type() == "number") ? (@ > 9223372036854775807 || @ < -9223372036854775808)' THEN
        PERFORM @schema@.reject('headers', 'have a number that does not fit in 64 bits: send it as a string');
    ELSIF headers ? 'outbox-ordering-key' THEN
        PERFORM @schema@.reject('headers', 'may not set outbox-ordering-key: pass ordering_key instead');
    ELSIF headers ?| '{CC,BCC}' AND headers @? 'strict $.keyvalue() ? (@.key == "CC" || @.key == "BCC")
            ? (@.value.type() != "array" || exists(@.value[*] ? (@.type() != "string")))' THEN
        PERFORM @schema@.reject('headers', 'CC and BCC are routing keys to RabbitMQ: make each an array of strings');
    ELSIF octet_length(headers::text) > 255 THEN
        PERFORM @schema@.check_name('a name in headers', name #>> '{}')
        FROM jsonb_path_query(headers, 'strict $.** ? (@.type() == "object").keyvalue().key') name
        WHERE octet_length(name #>> '{}') > 255;
    END IF;
END $$;

CREATE FUNCTION @schema@.check_properties(properties jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text;
    value jsonb;
    most bigint;
BEGIN
    IF jsonb_typeof(properties) <> 'object' THEN
        PERFORM @schema@.reject('properties', 'must be a JSON object, such as {"priority": 5}');
    END IF;
    FOR name, value IN SELECT * FROM jsonb_each(jsonb_strip_nulls(properties)) LOOP
        IF name IN ('content_type', 'content_encoding', 'correlation_id', 'reply_to', 'type') THEN
            IF jsonb_typeof(value) <> 'string' THEN
                PERFORM @schema@.reject('properties.' || name, 'must be a string');
            END IF;
            PERFORM @schema@.check_name('properties.' || name, value #>> '{}');
        ELSIF name IN ('priority', 'expiration') THEN
            most := CASE name WHEN 'priority' THEN 255 ELSE 4294967295 END;
            IF (CASE WHEN value #>> '{}' ~ '^[0-9]{1,10}$' THEN (value #>> '{}')::bigint > most ELSE true END) THEN
                PERFORM @schema@.reject('properties.' || name, format('must be a whole number%s from 0 to %s',
                    CASE name WHEN 'expiration' THEN ' of milliseconds' END, most));
            END IF;
        ELSE
            PERFORM @schema@.reject('properties.' || left(name, 60), 'cannot be set: use content_type, '
                'content_encoding, correlation_id, reply_to, type, priority or expiration, or put it in headers');
        END IF;
    END LOOP;
END $$;

-- The one way in, behind every form of @schema@.enqueue. The usual call runs one test and one insert.
CREATE FUNCTION @schema@.put(
    routing_key text, payload bytea, content_type text, exchange text, ordering_key text, headers jsonb,
    properties jsonb, deliver_at timestamptz, message_id text, mandatory boolean
) RETURNS text LANGUAGE plpgsql AS $$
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
        PERFORM @schema@.check_name('routing_key', routing_key), @schema@.check_name('exchange', exchange),
            @schema@.check_name('message_id', message_id), @schema@.check_payload(payload),
            @schema@.check_name('ordering_key', coalesce(ordering_key, ''));
        IF message_id = '' THEN
            PERFORM @schema@.reject('message_id', 'is empty: leave it out to get a new UUID');
        ELSIF NOT isfinite(deliver_at) THEN
            PERFORM @schema@.reject('deliver_at', 'is infinite: give a time, or leave it out to send now');
        END IF;
        headers := nullif(nullif(headers, 'null'), '{}');
        IF headers IS NOT NULL THEN
            PERFORM @schema@.check_headers(headers);
        END IF;
        IF properties <> 'null' THEN
            PERFORM @schema@.check_properties(properties);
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
        IF exchange = 'outbox.commands' AND ordering_key IS NULL AND routing_key = (SELECT s.name FROM @schema@.service s) THEN
            PERFORM @schema@.receive(routing_key, message_id, coalesce(name, routing_key), exchange, routing_key,
                NULL, content_type, headers, properties, payload, deliver_at);
            RETURN message_id;
        END IF;
    END IF;

    INSERT INTO @schema@.message
        (due, mandatory, message_id, name, exchange, routing_key, ordering_key, content_type, headers, properties, payload)
    VALUES (coalesce(deliver_at, '-infinity'), coalesce(mandatory, true), message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload);
    RETURN message_id;
END $$;

-- One form for each type of payload. The planner inlines them.
DO $$
DECLARE
    form record;
BEGIN
    FOR form IN VALUES
        ('jsonb', 'convert_to(payload::text, ''UTF8'')', 'application/json'),
        ('json', 'convert_to(payload::text, ''UTF8'')', 'application/json'),
        ('text', 'convert_to(payload, ''UTF8'')', 'text/plain'),
        ('bytea', 'payload', 'application/octet-stream')
    LOOP
        EXECUTE format($form$
            CREATE FUNCTION @schema@.enqueue(
                routing_key text, payload %s, exchange text DEFAULT 'outbox.events', ordering_key text DEFAULT NULL,
                headers jsonb DEFAULT NULL, properties jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
                message_id text DEFAULT NULL, mandatory boolean DEFAULT true
            ) RETURNS text LANGUAGE sql
            RETURN @schema@.put(routing_key, %s, %L, exchange, ordering_key, headers, properties, deliver_at,
                message_id, mandatory)
        $form$, form.column1, form.column2, form.column3);
    END LOOP;
END $$;

-- The bindings of this service's queue. One that is not `wanted` stays until the relay has unbound it.
CREATE TABLE @schema@.subscription (
    exchange text,
    pattern  text,
    wanted   boolean NOT NULL DEFAULT true,
    PRIMARY KEY (exchange, pattern)
);

CREATE FUNCTION @schema@.subscribe(exchange text DEFAULT 'outbox.events', pattern text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.check_name('exchange', exchange), @schema@.check_name('pattern', pattern);
    IF exchange = '' THEN
        PERFORM @schema@.reject('exchange', 'is empty, and the default exchange takes no bindings: name another');
    END IF;
    INSERT INTO @schema@.subscription AS s VALUES (exchange, pattern)
    ON CONFLICT ON CONSTRAINT subscription_pkey DO UPDATE SET wanted = true WHERE NOT s.wanted;
END $$;

CREATE FUNCTION @schema@.unsubscribe(exchange text DEFAULT 'outbox.events', pattern text DEFAULT NULL)
RETURNS void LANGUAGE sql AS $$
    SELECT @schema@.check_name('pattern', pattern);
    UPDATE @schema@.subscription s SET wanted = false
    WHERE (s.exchange, s.pattern) = (unsubscribe.exchange, unsubscribe.pattern);
$$;
