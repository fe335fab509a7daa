-- Context: headers, such as a tenant, that follow the work from message to message.
--
-- A message names its context in the header `outbox-context`, with commas between the names. A transaction keeps
-- its context in a setting, which ends with it. Each message that it sends and each saga that it starts gets that.

CREATE OR REPLACE FUNCTION @schema@.is_context_name(name text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN name ~ '^[A-Za-z0-9_.-]{1,100}$' AND name !~* '^(outbox-.*|b?cc|traceparent|tracestate)$';

-- A message's context, or NULL. Anyone may have written these headers, so what cannot be context is left out.
CREATE OR REPLACE FUNCTION @schema@.context_of(headers jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(name, headers -> name)
        FROM string_to_table(headers ->> 'outbox-context', ',') written, btrim(written) name
        WHERE @schema@.is_context_name(name) AND jsonb_typeof(headers -> name) IN ('string', 'number', 'boolean'));
END $$;

-- Adds a context to a message's headers. Their own values win.
CREATE OR REPLACE FUNCTION @schema@.with_context(headers jsonb, context jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF coalesce(context, '{}') = '{}' THEN
        RETURN headers;
    END IF;
    RETURN context || coalesce(headers, '{}') || jsonb_build_object('outbox-context', (
        SELECT string_agg(name, ',')
        FROM jsonb_object_keys(context || coalesce(@schema@.context_of(headers), '{}')) name));
END $$;

CREATE OR REPLACE FUNCTION @schema@.has_context() RETURNS boolean LANGUAGE sql STABLE
RETURN (current_setting('outbox.context', true) <> '') IS TRUE;

-- This transaction's context.
CREATE OR REPLACE FUNCTION @schema@.context() RETURNS jsonb LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('outbox.context', true), ''), '{}')::jsonb;

-- The headers with which this transaction sends a message.
--
-- An external handler has no transaction to keep its context in. So the library passes the headers of that
-- handler's own message along, in `outbox-inherit`.
CREATE OR REPLACE FUNCTION @schema@.in_context(headers jsonb) RETURNS jsonb LANGUAGE sql STABLE
RETURN @schema@.with_context(headers - 'outbox-inherit',
    coalesce(@schema@.context_of(headers -> 'outbox-inherit'), '{}') || @schema@.context());

CREATE OR REPLACE FUNCTION @schema@.replace_context(context jsonb) RETURNS text LANGUAGE sql
RETURN set_config('outbox.context', coalesce(nullif(context, '{}')::text, ''), true);

-- Gives this transaction the context of the message that it handles, and no other.
CREATE OR REPLACE FUNCTION @schema@.adopt_context(headers jsonb) RETURNS text LANGUAGE sql
RETURN CASE WHEN headers ? 'outbox-context' OR @schema@.has_context()
    THEN @schema@.replace_context(@schema@.context_of(headers)) END;

CREATE OR REPLACE FUNCTION @schema@.set_context(name text, value text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    context jsonb;
BEGIN
    IF @schema@.is_context_name(name) IS NOT TRUE THEN
        PERFORM @schema@.reject('name', 'must have 1 to 100 ASCII letters, digits, ''_'', ''-'' or ''.'', and may not '
            'be CC, BCC, traceparent, tracestate or start with outbox-');
    ELSIF value IS NULL THEN
        PERFORM @schema@.reject('value', 'is NULL: give it a value');
    END IF;
    context := @schema@.context() || jsonb_build_object(name, value);
    IF octet_length(context::text) > 4096 THEN
        PERFORM @schema@.reject('the context', 'takes more than 4 KiB as JSON: move that data to the payload');
    END IF;
    PERFORM @schema@.replace_context(context);
END $$;
