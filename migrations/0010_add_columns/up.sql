-- Adds the new columns beside the old ones. Programs of version 9 keep running.
--
-- Those programs write only the old columns, so triggers fill the new ones. Migration 11 passes
-- the existing rows through the same triggers, and migration 12 drops them.

UPDATE @schema@.migration SET serves = 9 WHERE version = 10;

-- One step or undo of a saga, or one request from outside any saga. See sql/calls.sql.
CREATE TYPE @schema@.call_id AS (origin text, id uuid, step text, direction text, generation integer);

-- What the barrier needs of a command in order to answer it later, or to run it again.
CREATE TYPE @schema@.saved_command AS (
    sender text, message_id text, name text, exchange text, routing_key text, content_type text, headers jsonb,
    properties jsonb, payload bytea
);

ALTER TABLE @schema@.inbox
    -- Becomes `call` in migration 12.
    ADD COLUMN typed_call @schema@.call_id,
    -- These four describe an event for the saga in `saga_id`. Its kind is advance, reply or resolve.
    -- A local step has the kind `step`: see sql/local_steps.sql.
    ADD COLUMN event_kind text,
    ADD COLUMN event_call @schema@.call_id,
    ADD COLUMN event_outcome text,
    ADD COLUMN event_has_locks boolean,
    -- When it first became due, if `run_at` no longer says so. Its age counts from here.
    ADD COLUMN due_at timestamptz,
    -- The row before it in its key's line, until that row's `next` can be written. See sql/intake.sql.
    ADD COLUMN follows bigint;

-- Kept while an answer is owed, or an undo may have to run again.
ALTER TABLE @schema@.barrier ADD COLUMN saved_command @schema@.saved_command;

-- Version 9 did not record names. Its rows get the empty name, which matches any.
ALTER TABLE @schema@.seen ADD COLUMN name text COLLATE "C" NOT NULL DEFAULT '';

CREATE FUNCTION @schema@.convert_call(call text) RETURNS @schema@.call_id LANGUAGE sql STRICT
RETURN (
    SELECT (part[1], part[2]::uuid, part[3], part[4], part[5]::integer)::@schema@.call_id
    FROM string_to_array(call, ':') part
);

CREATE FUNCTION @schema@.convert_inbox_row() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    planned_steps jsonb;
    phases jsonb;
    step_index integer;
BEGIN
    NEW.typed_call := @schema@.convert_call(NEW.call);
    IF NEW.saga_id IS NULL THEN
        RETURN NEW;
    END IF;
    NEW.event_kind := coalesce(NEW.headers ->> 'news', 'advance');
    SELECT p.definition -> 'steps', s.progress -> 'steps' INTO planned_steps, phases
    FROM @schema@.saga s JOIN @schema@.plan p USING (name, version) WHERE s.id = NEW.saga_id;

    IF NEW.event_kind = 'resolve' THEN
        step_index := NEW.headers #>> '{call,step}';
        NEW.event_call := ('saga', NEW.saga_id, planned_steps -> step_index ->> 'name',
            CASE NEW.headers #>> '{call,undo}' WHEN 'true' THEN 'undo' ELSE 'do' END,
            NEW.headers #>> '{call,generation}')::@schema@.call_id;
    ELSIF NEW.event_kind = 'reply' THEN
        NEW.event_call := @schema@.convert_call(NEW.headers ->> 'call');
        NEW.event_outcome := NEW.headers ->> 'outcome';
        NEW.event_has_locks := NEW.headers ->> 'locks';
        -- A signal that a worker has yet to read must still win over later ones, so record it as the first.
        SELECT ordinality - 1 INTO step_index FROM jsonb_array_elements(planned_steps) WITH ORDINALITY
        WHERE value ->> 'name' = (NEW.event_call).step AND value -> 'action' ? 'signal';
        IF NEW.event_outcome = 'ok' AND phases -> step_index ?| '{ahead,open}' THEN
            -- An earlier one may wait too, and not be converted yet.
            NEW.payload := coalesce((
                SELECT payload FROM @schema@.inbox
                WHERE saga_id = NEW.saga_id AND (id < NEW.id) IS TRUE
                  AND headers -> 'call' = NEW.headers -> 'call' AND headers ->> 'outcome' = 'ok'
                ORDER BY received_at, id LIMIT 1), NEW.payload);
            INSERT INTO @schema@.saga_call AS c (saga_id, step, payload)
            VALUES (NEW.saga_id, (NEW.event_call).step, NEW.payload)
            ON CONFLICT (saga_id, step) DO UPDATE SET payload = coalesce(c.payload, excluded.payload)
            RETURNING c.payload INTO NEW.payload;
        END IF;
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER convert_row BEFORE INSERT OR UPDATE ON @schema@.inbox FOR EACH ROW
WHEN (NEW.call IS NOT NULL AND NEW.typed_call IS NULL OR NEW.saga_id IS NOT NULL AND NEW.event_kind IS NULL)
EXECUTE FUNCTION @schema@.convert_inbox_row();

CREATE FUNCTION @schema@.convert_barrier_row() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    c @schema@.inbox := NEW.command;
BEGIN
    NEW.saved_command := CASE WHEN c.call IS NOT NULL THEN
        (c.sender, c.message_id, c.name, c.exchange, c.routing_key, c.content_type, c.headers, c.properties,
            c.payload)::@schema@.saved_command
    END;
    RETURN NEW;
END $$;

CREATE TRIGGER convert_row BEFORE INSERT OR UPDATE ON @schema@.barrier FOR EACH ROW
WHEN ((NEW.command).call IS NOT NULL OR (NEW.saved_command).sender IS NOT NULL)
EXECUTE FUNCTION @schema@.convert_barrier_row();

-- Migration 11 attaches this to the protected tables. It gets its body from sql/guard.sql, with migration 12.
CREATE FUNCTION @schema@.guard_truncate() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
