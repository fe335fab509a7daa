-- Semantic locks: they last until a saga ends, and so across transactions and services.
--
-- A transaction acts for a saga through the setting @schema@.call, which is a call (see
-- @schema@.barrier), a colon, and the inbox row being handled.

CREATE TABLE @schema@.lock (
    since     timestamptz NOT NULL DEFAULT clock_timestamp(),
    saga_id   uuid NOT NULL,
    saga_name text NOT NULL,
    resource  text PRIMARY KEY
);
CREATE INDEX lock_holder ON @schema@.lock (saga_id);
CREATE INDEX lock_age ON @schema@.lock (since);

-- Sagas whose locks here have been released. Their late steps do not run.
CREATE TABLE @schema@.released (
    saga_id uuid PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX released_age ON @schema@.released (at);

CREATE FUNCTION @schema@.act_for(call text, inbox_id bigint DEFAULT 0) RETURNS text LANGUAGE sql
RETURN set_config('outbox.call', call || ':' || inbox_id::text, true);

CREATE FUNCTION @schema@.acting(part integer) RETURNS text LANGUAGE sql STABLE
RETURN nullif(split_part(current_setting('outbox.call', true), ':', part), '');

CREATE FUNCTION @schema@.raise_locked(resource text, saga_name text, saga_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'outbox: % is locked by the saga % (%): try again when that has ended', resource, saga_name, saga_id
        USING ERRCODE = 'OB003', TABLE = resource, COLUMN = saga_name, CONSTRAINT = saga_id::text;
END $$;

-- The table that a row belongs to, past any partition.
CREATE FUNCTION @schema@.table_of(a_row anyelement) RETURNS regclass LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(pg_partition_root(typrelid), typrelid::regclass) FROM pg_type WHERE oid = pg_typeof(a_row));
END $$;

CREATE FUNCTION @schema@.key_of(a_table regclass) RETURNS name[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT attname FROM pg_attribute WHERE attrelid = a_table AND attnum = key)
        FROM pg_index, unnest(indkey[0:indnkeyatts - 1]) key WHERE indrelid = a_table AND indisprimary);
END $$;

-- A row's name as a resource, such as `public.accounts[7]`. It must not depend on a session's settings.
CREATE FUNCTION @schema@.resource_of(a_row anyelement) RETURNS text LANGUAGE plpgsql STABLE
SET timezone = 'UTC' SET bytea_output = 'hex' SET intervalstyle = 'iso_8601' SET extra_float_digits = 1 AS $$
DECLARE
    a_table regclass := @schema@.table_of(a_row);
    fields jsonb := to_jsonb(a_row);
BEGIN
    RETURN (pg_identify_object('pg_class'::regclass, a_table, 0)).identity
        || (SELECT jsonb_agg(fields -> key::text)::text FROM unnest(@schema@.key_of(a_table)) key);
END $$;

-- The lock that another saga has on this row, as of the caller's snapshot. All NULL if there is none.
CREATE FUNCTION @schema@.lock_on(a_row anyelement) RETURNS @schema@.lock LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted text := @schema@.resource_of(a_row);
BEGIN
    RETURN (SELECT l FROM @schema@.lock l WHERE resource = wanted AND saga_id::text IS DISTINCT FROM @schema@.acting(2));
END $$;

-- Locks a named resource for the saga that this transaction acts for, or raises OB003.
CREATE FUNCTION @schema@.take_lock(resource text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    me uuid := @schema@.acting(2);
    job @schema@.inbox := (SELECT i FROM @schema@.inbox i WHERE id = @schema@.acting(6)::bigint);
    own @schema@.saga := (SELECT s FROM @schema@.saga s WHERE id = me);
    holder @schema@.lock;
    ahead @schema@.inbox;
BEGIN
    IF me IS NULL THEN
        PERFORM @schema@.reject('a lock', 'belongs to a saga: take it in a step''s handler, or in the writes of start_with');
    ELSIF (octet_length(resource) BETWEEN 1 AND 2000) IS NOT TRUE THEN
        PERFORM @schema@.reject('resource', 'must have 1 to 2000 bytes');
    ELSIF own.state IN ('completed', 'compensated') THEN
        RETURN;
    END IF;
    LOOP
        INSERT INTO @schema@.lock (saga_id, saga_name, resource)
        VALUES (me, coalesce(own.name, job.headers ->> 'outbox-saga', ''), resource) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        SELECT * INTO holder FROM @schema@.lock l WHERE l.resource = take_lock.resource;
        IF holder.saga_id = me THEN
            RETURN;
        ELSIF FOUND THEN
            PERFORM @schema@.raise_locked(resource, holder.saga_name, holder.saga_id);
        END IF;
    END LOOP;
    ahead := @schema@.first_in_line(resource);
    IF split_part(ahead.call, ':', 2) <> me::text AND ahead.waiting_since < coalesce(job.waiting_since, 'infinity') THEN
        PERFORM @schema@.raise_locked(resource, coalesce(ahead.headers ->> 'outbox-saga', ''), split_part(ahead.call, ':', 2)::uuid);
    END IF;
END $$;

-- Locks a row of a protected table: SELECT @schema@.lock_row(a) FROM accounts a WHERE id = 7.
CREATE FUNCTION @schema@.lock_row(a_row anyelement) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    a_table regclass := @schema@.table_of(a_row);
    version_column text := (SELECT convert_from(rtrim(tgargs, '\x00'), 'UTF8') FROM pg_trigger
        WHERE tgrelid = a_table AND tgname = 'outbox_guard' AND tgenabled <> 'D');
BEGIN
    IF version_column IS NULL THEN
        PERFORM @schema@.reject(a_table::text, format('is not protected, so its locks would stop nobody: run SELECT @schema@.protect(%L)', a_table));
    END IF;
    -- The trigger raises the version, so a writer with an older snapshot conflicts.
    EXECUTE format('UPDATE %s t SET %2$I = t.%2$I WHERE %3$s', a_table, version_column,
        (SELECT string_agg(format('t.%1$I = ($1).%1$I', key), ' AND ') FROM unnest(@schema@.key_of(a_table)) key)) USING a_row;
    PERFORM @schema@.take_lock(@schema@.resource_of(a_row));
    RETURN true;
END $$;

-- Runs as its owner, so that a protected table's writers need no rights on our schema.
CREATE FUNCTION @schema@.guard() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    held @schema@.lock;
    before bigint;
BEGIN
    SELECT * INTO held FROM @schema@.lock
    WHERE resource = ANY (ARRAY[CASE WHEN TG_OP <> 'INSERT' THEN @schema@.resource_of(OLD) END,
                                CASE WHEN TG_OP <> 'DELETE' THEN @schema@.resource_of(NEW) END])
    ORDER BY saga_id::text IS NOT DISTINCT FROM @schema@.acting(2) LIMIT 1;
    IF FOUND AND held.saga_id::text IS DISTINCT FROM @schema@.acting(2) THEN
        PERFORM @schema@.raise_locked(held.resource, held.saga_name, held.saga_id);
    ELSIF TG_OP = 'DELETE' THEN
        IF FOUND AND @schema@.acting(4) = 'do' THEN
            PERFORM @schema@.reject(held.resource, 'is locked, and others would see it gone before its saga ends: mark it as deleted instead');
        END IF;
        RETURN OLD;
    ELSIF TG_OP = 'UPDATE' THEN
        before := to_jsonb(OLD) ->> TG_ARGV[0];
        IF (to_jsonb(NEW) ->> TG_ARGV[0])::bigint <= before THEN
            RETURN jsonb_populate_record(NEW, jsonb_build_object(TG_ARGV[0], before + 1));
        END IF;
    END IF;
    RETURN NEW;
END $$;

-- Makes every writer of a table raise its version and respect its locks. Safe to run twice.
CREATE FUNCTION @schema@.protect(a_table regclass, version_column name DEFAULT 'version') RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(@schema@.key_of(a_table)) = 0 THEN
        PERFORM @schema@.reject(a_table::text, 'has no primary key, by which its rows could be locked: add one');
    ELSIF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = a_table AND attname = version_column AND attnotnull
                      AND atttypid IN ('integer'::regtype, 'bigint'::regtype))
    THEN
        PERFORM @schema@.reject(a_table::text, format('has no integer or bigint NOT NULL column %I: add one, or pass its name', version_column));
    END IF;
    EXECUTE format('CREATE OR REPLACE TRIGGER outbox_guard BEFORE INSERT OR UPDATE OR DELETE ON %s
        FOR EACH ROW EXECUTE FUNCTION @schema@.guard(%L)', a_table, version_column);
END $$;

-- Waiters are inbox rows. One whose time is up has lost its place, even if no worker has told it so.
CREATE FUNCTION @schema@.first_in_line(resource text) RETURNS @schema@.inbox LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT i FROM @schema@.inbox i WHERE waits_for = resource AND wait_until > clock_timestamp() ORDER BY waiting_since LIMIT 1);
END $$;

CREATE FUNCTION @schema@.wake(resource text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    first bigint := (@schema@.first_in_line(resource)).id;
BEGIN
    IF first IS NOT NULL AND NOT EXISTS (SELECT FROM @schema@.lock l WHERE l.resource = wake.resource) THEN
        UPDATE @schema@.inbox SET run_at = clock_timestamp()
        WHERE id = (SELECT id FROM @schema@.inbox WHERE id = first AND (claim IS NULL) IS TRUE FOR UPDATE SKIP LOCKED);
    END IF;
END $$;

CREATE FUNCTION @schema@.leave_line(m @schema@.inbox) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @schema@.inbox SET waits_for = NULL WHERE id = m.id;
    PERFORM @schema@.wake(m.waits_for);
END $$;

-- For a handler that got OB003, after rolling back: waits its turn, using no attempt.
CREATE FUNCTION @schema@.wait_for_lock(id bigint, claim uuid, resource text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
    moment timestamptz := clock_timestamp();
    -- With jitter, only one side of a deadlock gives up.
    until timestamptz := coalesce(m.wait_until, moment + (1 - random() / 2) * interval '1 millisecond'
        * coalesce(substring(m.headers ->> 'outbox-lock-wait' FROM '^[0-9]{1,12}$')::bigint, 10000));
    reason text := 'it waited too long for a lock';
BEGIN
    IF m.call IS NULL OR m.call NOT LIKE 'saga:%' OR @schema@.direction_of(m.call) = 'undo-again' THEN
        PERFORM @schema@.postpone(id, claim, '1 second');
    ELSIF moment < until THEN
        -- A release wakes it. It also looks now and then, in case that came just before this commit.
        UPDATE @schema@.inbox i SET claim = NULL, suspect = false, waits_for = resource, wait_until = until,
            waiting_since = coalesce(waiting_since, moment), run_at = least(until, moment + '500 milliseconds')
        WHERE i.id = m.id;
        PERFORM @schema@.wake(resource), @schema@.wake(nullif(m.waits_for, resource));
    ELSIF m.headers -> 'outbox-refusable' = 'true' AND (@schema@.lock_barrier(m))[2].state NOT IN ('open', 'deferred') THEN
        PERFORM @schema@.refuse(id, claim, reason);
    ELSE
        PERFORM @schema@.fail(id, claim, reason, max_attempts => 1);
    END IF;
END $$;

-- Frees a saga's locks in this service, and stops its late steps.
CREATE FUNCTION @schema@.release(the_saga uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    freed text;
BEGIN
    INSERT INTO @schema@.released VALUES (the_saga) ON CONFLICT DO NOTHING;
    FOR freed IN DELETE FROM @schema@.lock WHERE saga_id = the_saga RETURNING resource LOOP
        PERFORM @schema@.wake(freed);
    END LOOP;
END $$;

-- With no `service`, it is this one.
CREATE FUNCTION @schema@.send_release(the_saga uuid, service text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF service IS NULL OR service = (SELECT name FROM @schema@.service) THEN
        PERFORM @schema@.release(the_saga);
    ELSE
        INSERT INTO @schema@.message (name, exchange, routing_key, headers, payload)
        VALUES ('outbox.release', 'outbox.commands', service, jsonb_build_object('outbox-saga-id', the_saga), '');
    END IF;
END $$;

-- A step that was already running when its saga's release came may have locked something since.
CREATE FUNCTION @schema@.release_stragglers() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.release(saga_id) FROM @schema@.lock l
    WHERE since > now() - interval '5 minutes' AND (SELECT true FROM @schema@.released r WHERE r.saga_id = l.saga_id);
END $$;
