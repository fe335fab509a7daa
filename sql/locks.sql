-- Semantic locks: they last until a saga ends, and so across transactions and services.
--
-- A child saga's locks belong to its root saga, which knows only the services of its own steps. So a
-- child leaves a row in `held_release` for each service where it has locks, and its service passes the
-- root's release on. A service also holds that release back until the root's children there have ended,
-- so that their hooks still have the locks. A row with the service '' stands for that.

-- Makes this transaction act for a saga: it may take the saga's locks, and write what they protect.
-- The stage is a call's direction, or `end:<id>` in that saga's hook. `inbox_id` is the row being handled, if any.
CREATE OR REPLACE FUNCTION @schema@.act_for(saga uuid, stage text, inbox_id bigint DEFAULT 0) RETURNS text LANGUAGE sql
RETURN set_config('outbox.acting', '{' || saga::text || ',' || stage || ',' || inbox_id::text || '}', true);

CREATE OR REPLACE FUNCTION @schema@.acting_saga() RETURNS text LANGUAGE sql STABLE
RETURN (nullif(current_setting('outbox.acting', true), '')::text[])[1];

CREATE OR REPLACE FUNCTION @schema@.acting_stage() RETURNS text LANGUAGE sql STABLE
RETURN (nullif(current_setting('outbox.acting', true), '')::text[])[2];

CREATE OR REPLACE FUNCTION @schema@.acting_inbox_id() RETURNS bigint LANGUAGE sql STABLE
RETURN (nullif(current_setting('outbox.acting', true), '')::text[])[3]::bigint;

CREATE OR REPLACE FUNCTION @schema@.raise_locked(resource text, saga_name text, saga_id uuid)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    RAISE 'outbox: % is locked by the saga % (%): try again when that has ended', resource, saga_name, saga_id
        USING ERRCODE = 'OB003', TABLE = resource, COLUMN = saga_name, CONSTRAINT = saga_id::text;
END $$;

-- Locks a named resource for the saga that this transaction acts for, or raises OB003.
CREATE OR REPLACE FUNCTION @schema@.take_lock(resource text) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    me uuid := @schema@.acting_saga();
    job @schema@.inbox := (SELECT i FROM @schema@.inbox i WHERE id = @schema@.acting_inbox_id());
    own @schema@.saga := (SELECT s FROM @schema@.saga s WHERE id = me);
    holder @schema@.lock;
    ahead @schema@.inbox;
    ahead_owner uuid;
BEGIN
    IF me IS NULL THEN
        PERFORM @schema@.reject('a lock',
            'belongs to a saga: take it in a step''s handler, or in the writes of start_with');
    ELSIF (octet_length(resource) BETWEEN 1 AND 2000) IS NOT TRUE THEN
        PERFORM @schema@.reject('resource', 'must have 1 to 2000 bytes');
    ELSIF own.state IN ('completed', 'compensated') THEN
        RETURN;
    END IF;
    LOOP
        INSERT INTO @schema@.lock (saga_id, saga_name, resource)
        VALUES (me, coalesce(own.name, @schema@.lock_owner_name(job.headers)), resource) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        SELECT * INTO holder FROM @schema@.lock l WHERE l.resource = take_lock.resource;
        IF holder.saga_id = me THEN
            RETURN;
        ELSIF FOUND THEN
            PERFORM @schema@.raise_locked(resource, holder.saga_name, holder.saga_id);
        END IF;
    END LOOP;
    ahead := @schema@.first_in_line(resource);
    ahead_owner := @schema@.lock_owner(ahead.call, ahead.headers);
    IF ahead_owner <> me AND ahead.waiting_since < coalesce(job.waiting_since, 'infinity') THEN
        PERFORM @schema@.raise_locked(resource, @schema@.lock_owner_name(ahead.headers), ahead_owner);
    END IF;
END $$;

-- Waiters are inbox rows. One whose time is up has lost its place, even if no worker has told it so.
CREATE OR REPLACE FUNCTION @schema@.first_in_line(resource text)
RETURNS @schema@.inbox LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    RETURN (SELECT i FROM @schema@.inbox i WHERE waits_for = resource AND wait_until > clock_timestamp()
        ORDER BY waiting_since LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION @schema@.wake(resource text) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    first bigint := (@schema@.first_in_line(resource)).id;
BEGIN
    IF first IS NOT NULL AND NOT EXISTS (SELECT FROM @schema@.lock l WHERE l.resource = wake.resource) THEN
        UPDATE @schema@.inbox SET run_at = clock_timestamp()
        WHERE id = (SELECT id FROM @schema@.inbox WHERE id = first AND (claim IS NULL) IS TRUE FOR UPDATE SKIP LOCKED);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @schema@.leave_line(m @schema@.inbox) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.inbox SET waits_for = NULL WHERE id = m.id;
    PERFORM @schema@.wake(m.waits_for);
END $$;

-- For a handler that got OB003, after rolling back: waits its turn, using no attempt.
CREATE OR REPLACE FUNCTION @schema@.wait_for_lock(id bigint, claim uuid, resource text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox := @schema@.own(id, claim);
    moment timestamptz := clock_timestamp();
    -- With jitter, only one side of a deadlock gives up.
    until timestamptz := coalesce(m.wait_until, moment + (1 - random() / 2)
        * coalesce(@schema@.milliseconds(m.headers ->> 'outbox-lock-wait'), '10 seconds'));
    reason text := 'it waited too long for a lock';
BEGIN
    IF NOT @schema@.saga_awaits(m.call) THEN
        PERFORM @schema@.put_back(id, claim, '1 second');
    ELSIF moment < until THEN
        -- A release wakes it. It also looks now and then, in case that came just before this commit.
        UPDATE @schema@.inbox i SET claim = NULL, suspect = false, waits_for = resource, wait_until = until,
            waiting_since = coalesce(waiting_since, moment), run_at = least(until, moment + '500 milliseconds')
        WHERE i.id = m.id;
        PERFORM @schema@.wake(resource), @schema@.wake(nullif(m.waits_for, resource));
    ELSIF m.headers -> 'outbox-refusable' = 'true'
        AND (@schema@.lock_barrier(m))[2].state NOT IN ('open', 'deferred')
    THEN
        PERFORM @schema@.refuse(id, claim, reason);
    ELSE
        PERFORM @schema@.fail(id, claim, reason, max_attempts => 1);
    END IF;
END $$;

-- Frees a saga's locks in this service, and stops its late steps.
CREATE OR REPLACE FUNCTION @schema@.release(the_saga uuid) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    freed text;
    held record;
BEGIN
    INSERT INTO @schema@.released (saga_id) VALUES (the_saga) ON CONFLICT DO NOTHING;
    IF (SELECT true FROM @schema@.saga WHERE trace ? 'outbox-root-id' AND ended_at IS NULL
        AND trace ->> 'outbox-root-id' = the_saga::text ORDER BY trace ->> 'outbox-root-id' LIMIT 1)
    THEN
        INSERT INTO @schema@.held_release (root_id, saga_id, service, check_until)
        VALUES (the_saga, the_saga, '', 'infinity') ON CONFLICT DO NOTHING;
        RETURN;
    END IF;
    FOR freed IN DELETE FROM @schema@.lock WHERE saga_id = the_saga RETURNING resource LOOP
        PERFORM @schema@.wake(freed);
    END LOOP;
    -- A participant of release 0.1.0 knows nothing of roots, and has locked things for the child itself.
    FOR held IN
        WITH taken AS (DELETE FROM @schema@.held_release WHERE root_id = the_saga RETURNING *)
        SELECT DISTINCT owner, service FROM taken, unnest(ARRAY[root_id, saga_id]) owner WHERE service <> ''
    LOOP
        PERFORM @schema@.send_release(held.owner, held.service);
    END LOOP;
END $$;

-- With no `service`, it is this one.
CREATE OR REPLACE FUNCTION @schema@.send_release(the_saga uuid, service text)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    IF service IS NULL OR service = (SELECT name FROM @schema@.service) THEN
        PERFORM @schema@.release(the_saga);
    ELSE
        INSERT INTO @schema@.message (name, exchange, routing_key, headers, payload)
        VALUES ('outbox.release', 'outbox.commands', service, jsonb_build_object('outbox-saga-id', the_saga), '');
    END IF;
END $$;

-- A step that was already running when its saga's release came may have locked something since. And two
-- children that ended at the same time have each left the release to the other.
CREATE OR REPLACE FUNCTION @schema@.release_stragglers() RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    PERFORM @schema@.release(saga_id) FROM @schema@.lock l
    WHERE since > now() - interval '5 minutes' AND (SELECT true FROM @schema@.released r WHERE r.saga_id = l.saga_id);
    PERFORM @schema@.release(root_id) FROM (
        SELECT DISTINCT root_id FROM @schema@.held_release h
        WHERE check_until > now()
          AND (service = '' OR (SELECT true FROM @schema@.released r WHERE r.saga_id = h.root_id))) due;
END $$;
