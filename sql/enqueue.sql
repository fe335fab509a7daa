-- Writing to the outbox, in the caller's transaction.
--
-- Senders of every release call these, also while a migration replaces them. So `put`, and each
-- function that it calls, keeps its name and its arguments.

CREATE OR REPLACE FUNCTION @schema@.check_payload(payload bytea) RETURNS void LANGUAGE plpgsql AS $$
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
CREATE OR REPLACE FUNCTION @schema@.check_headers(headers jsonb) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION @schema@.check_properties(properties jsonb) RETURNS void LANGUAGE plpgsql AS $$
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

-- The one way in, behind every form of outbox.enqueue. The usual call runs one test and one insert.
CREATE OR REPLACE FUNCTION @schema@.put(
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
        AND headers IS NULL AND properties IS NULL AND deliver_at IS NULL AND NOT @schema@.has_context()) IS NOT TRUE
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
        IF (@schema@.has_context() OR headers ? 'outbox-inherit') AND (jsonb_typeof(headers) <> 'object') IS NOT TRUE THEN
            headers := @schema@.in_context(headers);
        END IF;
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
        IF exchange = 'outbox.commands' AND ordering_key IS NULL
            AND routing_key = (SELECT s.name FROM @schema@.service s)
        THEN
            PERFORM @schema@.receive(routing_key, message_id, coalesce(nullif(name, ''), routing_key), exchange,
                routing_key, NULL, content_type, headers, properties, payload, deliver_at);
            RETURN message_id;
        ELSIF deliver_at IS NOT NULL THEN
            PERFORM @schema@.put_delayed(deliver_at, coalesce(mandatory, true), message_id, name, exchange, routing_key,
                ordering_key, content_type, headers, properties, payload);
            RETURN message_id;
        END IF;
    END IF;

    INSERT INTO @schema@.message
        (mandatory, message_id, name, exchange, routing_key, ordering_key, content_type, headers, properties, payload)
    VALUES (coalesce(mandatory, true), message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload);
    RETURN message_id;
END $$;

-- One form for each type of payload. The planner inlines them.

CREATE OR REPLACE FUNCTION @schema@.enqueue(
    routing_key text, payload jsonb, exchange text DEFAULT 'outbox.events', ordering_key text DEFAULT NULL,
    headers jsonb DEFAULT NULL, properties jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    message_id text DEFAULT NULL, mandatory boolean DEFAULT true
) RETURNS text LANGUAGE sql
RETURN @schema@.put(routing_key, convert_to(payload::text, 'UTF8'), 'application/json', exchange, ordering_key,
    headers, properties, deliver_at, message_id, mandatory);

CREATE OR REPLACE FUNCTION @schema@.enqueue(
    routing_key text, payload json, exchange text DEFAULT 'outbox.events', ordering_key text DEFAULT NULL,
    headers jsonb DEFAULT NULL, properties jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    message_id text DEFAULT NULL, mandatory boolean DEFAULT true
) RETURNS text LANGUAGE sql
RETURN @schema@.put(routing_key, convert_to(payload::text, 'UTF8'), 'application/json', exchange, ordering_key,
    headers, properties, deliver_at, message_id, mandatory);

CREATE OR REPLACE FUNCTION @schema@.enqueue(
    routing_key text, payload text, exchange text DEFAULT 'outbox.events', ordering_key text DEFAULT NULL,
    headers jsonb DEFAULT NULL, properties jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    message_id text DEFAULT NULL, mandatory boolean DEFAULT true
) RETURNS text LANGUAGE sql
RETURN @schema@.put(routing_key, convert_to(payload, 'UTF8'), 'text/plain', exchange, ordering_key,
    headers, properties, deliver_at, message_id, mandatory);

CREATE OR REPLACE FUNCTION @schema@.enqueue(
    routing_key text, payload bytea, exchange text DEFAULT 'outbox.events', ordering_key text DEFAULT NULL,
    headers jsonb DEFAULT NULL, properties jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    message_id text DEFAULT NULL, mandatory boolean DEFAULT true
) RETURNS text LANGUAGE sql
RETURN @schema@.put(routing_key, payload, 'application/octet-stream', exchange, ordering_key,
    headers, properties, deliver_at, message_id, mandatory);
