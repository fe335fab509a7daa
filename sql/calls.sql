-- Call ids. A call is a command whose sender wants an answer.
--
-- As text, a call id is `<origin>:<id>:<step>:<direction>:<generation>`. That text is the command's
-- correlation id, its idempotency key and its reply token. Everywhere else it is a `call_id` value.
--
--   origin      `saga`, or `request` for a command from outside any saga
--   id          the saga's id, or a new one for each request
--   step        the step's path, such as `lines[3].reserve`, or `-` for a request
--   direction   `do`, `undo`, or `undo-again`, which the barrier sends when a step succeeds after its undo
--   generation  rises when a person retries a refusal

-- The only place that reads a call id's text. It is for text that this service has written.
CREATE OR REPLACE FUNCTION @schema@.split_call(call text) RETURNS @schema@.call_id LANGUAGE sql IMMUTABLE
RETURN (split_part(call, ':', 1), split_part(call, ':', 2)::uuid, split_part(call, ':', 3), split_part(call, ':', 4),
    split_part(call, ':', 5)::integer)::@schema@.call_id;

-- The same for anyone's text. Returns NULL if that is no call id.
CREATE OR REPLACE FUNCTION @schema@.parse_call(call text) RETURNS @schema@.call_id LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN call ~ '^(saga|request):[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}:[^:]+:(do|undo|undo-again):[0-9]{1,9}$'
    THEN @schema@.split_call(call)
END;

CREATE OR REPLACE FUNCTION @schema@.format_call(call @schema@.call_id) RETURNS text LANGUAGE sql IMMUTABLE
RETURN (call).origin || ':' || (call).id::text || ':' || (call).step
    || ':' || (call).direction || ':' || (call).generation::text;

CREATE OR REPLACE FUNCTION @schema@.new_request() RETURNS @schema@.call_id LANGUAGE sql
RETURN ('request', gen_random_uuid(), '-', 'do', 0)::@schema@.call_id;

-- What a step and its undo share in the column `barrier.step`.
CREATE OR REPLACE FUNCTION @schema@.barrier_key(call @schema@.call_id) RETURNS text LANGUAGE sql IMMUTABLE
RETURN (call).id::text || ':' || (call).step;

-- Whether a saga waits for this call's answer. No saga knows of an `undo-again`.
CREATE OR REPLACE FUNCTION @schema@.saga_awaits(call @schema@.call_id) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN ((call).origin = 'saga' AND (call).direction <> 'undo-again') IS TRUE;

-- A step's name in its plan: `lines[].reserve` for the path `lines[3].reserve`.
CREATE OR REPLACE FUNCTION @schema@.planned_name(path text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN strpos(path, '[') = 0 THEN path ELSE regexp_replace(path, '[[][0-9]+]', '[]', 'g') END;

-- The saga that a call's locks belong to. For a child saga's call, that is the root saga.
CREATE OR REPLACE FUNCTION @schema@.lock_owner(call @schema@.call_id, headers jsonb)
RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN CASE WHEN headers ->> 'outbox-root-id' ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$'
    THEN (headers ->> 'outbox-root-id')::uuid ELSE (call).id END;

CREATE OR REPLACE FUNCTION @schema@.lock_owner_name(headers jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce(headers ->> 'outbox-root-saga', headers ->> 'outbox-saga', '');
