-- How workers claim inbox rows, and give them back.
--
-- A claim is a token and an expiry on the row, committed before the handler runs. Whatever a worker
-- records later must show that token, so a worker that has lost its claim can change nothing. Once the row
-- is given back, `claimed_at` says when that was. The repair after a jump of the clock needs it.
--
-- If a worker dies, we do not know which of its messages caused that. So they all become suspects, at
-- no cost, and each is retried by itself. Only a death under a suspect counts as an attempt.

-- Says that a worker with these names is alive, and frees their rows that other workers abandoned.
-- Returns whether suspects wait that could start.
CREATE OR REPLACE FUNCTION @schema@.heartbeat(names text[]) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox;
    database_was_steady boolean;
    inbox_names text[] := names || ARRAY(
        SELECT pattern FROM @schema@.subscription
        WHERE listener <> '' AND wanted AND replaces_handler AND listener = ANY (names));
BEGIN
    INSERT INTO @schema@.handler (name)
    SELECT n FROM unnest(names) n WHERE (SELECT true FROM @schema@.handler WHERE name = n) IS NULL ORDER BY n
    ON CONFLICT DO NOTHING;
    -- After an outage, or a jump of the clock, live claims have run out too. Their holders get 2 s to renew them.
    IF EXISTS (SELECT FROM @schema@.handler WHERE name = ANY (names) AND seen_at < now() - interval '5 seconds') THEN
        UPDATE @schema@.inbox SET run_at = now() + interval '2 seconds' WHERE id = ANY (ARRAY(
            SELECT id FROM @schema@.inbox i
            WHERE claim IS NOT NULL AND run_at < now() + interval '2 seconds' AND name = ANY (names)
              -- A claim that has had its 2 s is too close to the last heartbeat for this.
              AND (run_at > (SELECT seen_at + interval '3 seconds' FROM @schema@.handler h WHERE h.name = i.name)) IS TRUE
            FOR UPDATE SKIP LOCKED));
    END IF;
    UPDATE @schema@.handler
    SET seen_at = now(), is_outdated = false,
        since = CASE WHEN seen_at > now() - interval '1 minute' THEN since ELSE now() END
    WHERE name = ANY (ARRAY(
        SELECT name FROM @schema@.handler
        WHERE name = ANY (names) AND (seen_at < now() - interval '1 second' OR is_outdated)
        FOR UPDATE SKIP LOCKED));

    FOR m IN
        SELECT * FROM @schema@.inbox WHERE claim IS NOT NULL AND run_at <= clock_timestamp() AND name = ANY (inbox_names)
        FOR UPDATE SKIP LOCKED
    LOOP
        database_was_steady := pg_postmaster_start_time() < m.claimed_at AND NOT EXISTS (
            SELECT FROM @schema@.lease
            WHERE steady_since > m.claimed_at OR expires_at BETWEEN m.claimed_at AND clock_timestamp());
        IF m.suspect AND database_was_steady THEN
            PERFORM @schema@.fail(m.id, m.claim, 'its worker died or stopped answering, more than once, while it ran',
                retry_for => m.retry_for);
        END IF;
        UPDATE @schema@.inbox SET claim = NULL, suspect = true WHERE id = m.id AND NOT dead;
    END LOOP;
    RETURN EXISTS (
        SELECT FROM @schema@.inbox
        WHERE suspect AND claim IS NULL AND run_at <= clock_timestamp() AND name = ANY (inbox_names)
          AND (@schema@.room_for(name) = 0 OR @schema@.room_for(@schema@.successor_of(name)) = 0) IS NOT TRUE);
END $$;

-- One part of an idempotency key. With the separator escaped, different parts never make the same key.
CREATE OR REPLACE FUNCTION @schema@.key_part(part text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN replace(replace(part, '%', '%25'), ':', '%3A');

CREATE OR REPLACE FUNCTION @schema@.idempotency_key(i @schema@.inbox) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce(@schema@.format_call((i).call), CASE
    -- No escaped name has a `%40`, so it can stand between the event's name and the listener's.
    WHEN (i).message_name IS NOT NULL
    THEN @schema@.key_part((i).sender) || ':' || @schema@.key_part((i).message_name) || '%40' || (i).name
        || ':' || (i).message_id
    WHEN (i).key_has_name
    THEN @schema@.key_part((i).sender) || ':' || @schema@.key_part((i).name) || ':' || (i).message_id
    ELSE (i).sender || ':' || (i).message_id END);

-- Locks up to `max_rows` rows that became ready between two times, and about 8 MiB at most.
--
-- Names take turns, so that a flood of one does not starve the others. Each lock is a write, so each name
-- locks only its share. If some names have less than that, the others' share grows. No name gets more than
-- its room, if `rooms` has one for it.
CREATE OR REPLACE FUNCTION @schema@.lock_batch(
    names text[], rooms bigint[], max_rows integer, since timestamptz, until timestamptz,
    OUT ids bigint[], OUT oldest timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    max_bytes CONSTANT integer := 8388608;
    busy_names text[];
    first_times timestamptz[];
    busy_rooms bigint[];
    share bigint := 0;
    locked bigint := 0;
    bytes bigint := 0;
    with_more bigint;
BEGIN
    SELECT array_agg(wanted), array_agg(run_at), array_agg(room), count(*)
    INTO busy_names, first_times, busy_rooms, with_more
    FROM (
        SELECT wanted, run_at, room FROM unnest(names, rooms) asked (wanted, room), LATERAL (
            SELECT run_at FROM @schema@.inbox
            WHERE name = wanted AND run_at BETWEEN since AND until AND claim IS NULL AND NOT suspect
            ORDER BY run_at LIMIT 1) first
        ORDER BY run_at) busy;
    WHILE with_more > 0 AND locked < max_rows AND bytes < max_bytes LOOP
        share := share + (max_rows - locked + with_more - 1) / with_more;
        SELECT array_agg(id) FILTER (WHERE place <= max_rows AND total - size < max_bytes), min(run_at),
            count(*), max(total), count(*) FILTER (WHERE turn = share)
        INTO ids, oldest, locked, bytes, with_more
        FROM (
            SELECT *, row_number() OVER in_turns AS place, sum(size) OVER in_turns AS total FROM (
                SELECT ready.* FROM unnest(busy_names, first_times, busy_rooms) busy (wanted, first_time, room), LATERAL (
                    SELECT *, row_number() OVER (ORDER BY run_at, id) AS turn FROM (
                        SELECT id, run_at, octet_length(payload) AS size FROM @schema@.inbox
                        WHERE name = wanted AND run_at BETWEEN first_time AND until AND claim IS NULL AND NOT suspect
                        ORDER BY run_at, id LIMIT least(share, room) FOR UPDATE SKIP LOCKED) own_share) ready
                -- With more names than rows, those that have waited longest go first.
                LIMIT CASE share WHEN 1 THEN max_rows END) shares
            WINDOW in_turns AS (ORDER BY turn, run_at, id ROWS UNBOUNDED PRECEDING)) batch;
    END LOOP;
END $$;

-- Claims rows that can run now. Commit this before handling them.
--
--   alone     the caller's process runs nothing else, so it can be given a suspect
--   since     skips rows that were ready before then, and with them the deleted ones that an old snapshot keeps
--   commands  the names whose `reply_to` the caller answers, through whichever exchange they came
--   protocol  the version of these functions that the caller was written for. Callers of 0.1.0 pass none
CREATE OR REPLACE FUNCTION @schema@.claim(
    names text[], max_rows integer DEFAULT 1, hold interval DEFAULT '30 seconds', alone boolean DEFAULT true,
    since timestamptz DEFAULT NULL, commands text[] DEFAULT '{}', protocol integer DEFAULT 1
) RETURNS SETOF @schema@.claimed LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    token uuid := gen_random_uuid();
    moment timestamptz;
    ids bigint[];
    oldest timestamptz;
    needs_heartbeat boolean;
    is_plain boolean;
    inbox_names text[] := names;
    suspect_names text[] := names;
    claim_names text[];
    rooms bigint[];
BEGIN
    -- Such a worker would fail on every message, and each failure would use an attempt.
    IF protocol IS DISTINCT FROM 2 THEN
        RAISE 'outbox: this worker was written for another release: upgrade it. '
            'In SQL, call @schema@.begin_handling in place of @schema@.begin, and pass protocol => 2 to @schema@.claim'
            USING ERRCODE = 'OB004';
    ELSIF (max_rows >= 0) IS NOT TRUE THEN
        PERFORM @schema@.reject('max_rows', 'must be 0 or more');
    END IF;
    SELECT count(*) < cardinality(names), NOT EXISTS (SELECT FROM @schema@.special_names(names))
    INTO needs_heartbeat, is_plain FROM @schema@.handler h
    WHERE h.name = ANY (names) AND seen_at > now() - interval '2 seconds' AND NOT is_outdated;
    IF needs_heartbeat THEN
        PERFORM @schema@.heartbeat(names);
    END IF;
    IF NOT is_plain THEN
        SELECT * INTO inbox_names, claim_names, rooms, suspect_names FROM @schema@.lock_rooms(names, alone);
    END IF;
    moment := clock_timestamp();
    IF alone OR NOT is_plain AND max_rows > 0 THEN
        SELECT ARRAY[i.id] INTO ids FROM @schema@.inbox i
        WHERE i.suspect AND i.claim IS NULL AND run_at <= moment AND i.name = ANY (suspect_names)
        ORDER BY run_at LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    IF ids IS NULL AND max_rows > 0 THEN
        SELECT * INTO ids, oldest FROM @schema@.lock_batch(inbox_names, rooms, max_rows, coalesce(since, '-infinity'), moment);
    END IF;
    IF ids IS NULL THEN
        RETURN;
    ELSIF NOT is_plain THEN
        PERFORM @schema@.use_rates(ARRAY(
            SELECT unnest(@schema@.names_over(inbox_names[place]))
            FROM @schema@.inbox i, array_position(inbox_names, i.name COLLATE "default") place
            WHERE i.id = ANY (ids) AND rooms[place] IS NOT NULL));
    END IF;
    RETURN QUERY
    UPDATE @schema@.inbox i
    SET claim = token, claimed_at = moment, run_at = moment + hold, due_at = coalesce(i.due_at, i.run_at),
        -- Some frameworks put a `reply_to` on their events too. So intake cannot tell a request that came
        -- through another exchange from an event: only its handler can.
        call = coalesce(i.call, CASE
            WHEN i.name = ANY (commands) AND i.properties ->> 'reply_to' <> '' AND i.key_has_name
            THEN @schema@.new_request() END)
    WHERE i.id = ANY (ids)
    RETURNING i.id, i.claim,
        CASE WHEN is_plain THEN i.name ELSE claim_names[array_position(inbox_names, i.name COLLATE "default")] END,
        i.payload, i.content_type, i.headers, i.properties, i.sender, i.message_id, i.ordering_key, i.attempts + 1,
        @schema@.idempotency_key(i),
        @schema@.format_call(i.call), i.saga_id, i.suspect, oldest,
        -- Only a refusal is retried in a new generation, and a step that was refused has no undo.
        CASE WHEN (i.call).direction <> 'do'
            THEN @schema@.format_call(((i.call).origin, (i.call).id, (i.call).step, 'do', 0)::@schema@.call_id) END,
        i.call, i.event_kind, i.event_call, i.event_outcome, i.event_has_locks,
        coalesce(i.message_name, i.name COLLATE "default"), i.routing_key,
        CASE WHEN NOT is_plain THEN extract(epoch FROM
            @schema@.next_start(claim_names[array_position(inbox_names, i.name COLLATE "default")]) - moment)::float8 END;
END $$;

-- Keeps claims alive under handlers that take long.
CREATE OR REPLACE FUNCTION @schema@.renew(ids bigint[], claims uuid[], hold interval DEFAULT '30 seconds')
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.inbox SET run_at = clock_timestamp() + hold WHERE id = ANY (ARRAY(
        SELECT (SELECT i.id FROM @schema@.inbox i WHERE i.id = held.id AND (i.claim = held.claim) IS TRUE
                FOR UPDATE SKIP LOCKED)
        FROM unnest(ids, claims) held (id, claim)));
END $$;

CREATE OR REPLACE FUNCTION @schema@.claim_lost() RETURNS @schema@.inbox LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    RAISE 'outbox: the claim has run out, and another worker has the message: roll back' USING ERRCODE = 'OB002';
END $$;

-- Locks a claimed row, or fails the transaction if the claim no longer stands.
CREATE OR REPLACE FUNCTION @schema@.own(id bigint, claim uuid)
RETURNS @schema@.inbox LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    SELECT * INTO m FROM @schema@.inbox i WHERE i.id = own.id FOR UPDATE;
    RETURN CASE WHEN m.claim = claim THEN m ELSE @schema@.claim_lost() END;
END $$;

-- These rows have become the first of their keys.
CREATE OR REPLACE FUNCTION @schema@.let_run(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    doubted bigint[];
BEGIN
    WITH freed AS (
        UPDATE @schema@.inbox SET run_at = clock_timestamp(), due_at = coalesce(due_at, received_at)
        WHERE id = ANY (ids) RETURNING id, is_in_doubt)
    SELECT array_agg(id) INTO doubted FROM freed WHERE is_in_doubt;
    IF doubted IS NOT NULL THEN
        PERFORM @schema@.give_up(i, 'handler_failed') FROM @schema@.inbox i WHERE id = ANY (doubted);
    END IF;
END $$;

-- Deletes a row and lets the next of its key run. Given a claim that no longer stands, it fails the transaction.
CREATE OR REPLACE FUNCTION @schema@.remove_from_inbox(finished bigint, held uuid DEFAULT NULL)
RETURNS @schema@.inbox LANGUAGE plpgsql AS $$
DECLARE
    m @schema@.inbox;
BEGIN
    DELETE FROM @schema@.inbox WHERE id = finished AND (held IS NULL OR claim = held) RETURNING * INTO m;
    IF NOT FOUND AND held IS NOT NULL THEN
        RETURN @schema@.claim_lost();
    END IF;
    IF m.waits_for IS NOT NULL THEN
        PERFORM @schema@.wake(m.waits_for);
    END IF;
    IF m.next IS NOT NULL THEN
        PERFORM @schema@.let_run(ARRAY[m.next]);
    END IF;
    RETURN m;
END $$;

-- The same for many rows, which need no reply. A follower's claim is NULL: see batches.sql.
CREATE OR REPLACE FUNCTION @schema@.remove_all_from_inbox(ids bigint[], claims uuid[])
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    removed bigint;
    resources text[];
    next_ids bigint[];
BEGIN
    WITH gone AS (
        DELETE FROM @schema@.inbox i USING unnest(ids, claims) held (id, claim)
        WHERE i.id = ANY (ARRAY[held.id]) AND (i.claim IS NOT DISTINCT FROM held.claim AND NOT dead) IS TRUE
        RETURNING waits_for, next)
    SELECT count(*), array_agg(waits_for) FILTER (WHERE waits_for IS NOT NULL),
        array_agg(next) FILTER (WHERE next IS NOT NULL)
    INTO removed, resources, next_ids FROM gone;
    IF removed < cardinality(ids) THEN
        PERFORM @schema@.claim_lost();
    END IF;
    IF resources IS NOT NULL THEN
        PERFORM @schema@.wake(resource) FROM unnest(resources) resource;
    END IF;
    IF next_ids IS NOT NULL THEN
        PERFORM @schema@.let_run(next_ids);
    END IF;
END $$;

-- Gives a row back, to run after `delay`. It uses no attempt, and the row goes on ageing.
-- Returns whether `error` is new for this row.
CREATE OR REPLACE FUNCTION @schema@.put_back(id bigint, claim uuid, delay interval, error text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    last_error text := (SELECT i.error FROM @schema@.inbox i WHERE i.id = put_back.id);
    m @schema@.inbox;
BEGIN
    UPDATE @schema@.inbox i
    SET claim = NULL, suspect = false, claimed_at = clock_timestamp(), run_at = clock_timestamp() + delay,
        error = coalesce(left(put_back.error, 2000), i.error)
    WHERE i.id = put_back.id AND (i.claim = put_back.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM @schema@.leave_line(m);
    END IF;
    RETURN m.id IS NOT NULL AND m.error IS DISTINCT FROM last_error;
END $$;

-- The same at a handler's own wish. That delay is no fault, so the row's age starts again after it.
CREATE OR REPLACE FUNCTION @schema@.postpone(id bigint, claim uuid, delay interval DEFAULT '0')
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.inbox i SET due_at = NULL
    WHERE i.id = postpone.id AND (i.claim = postpone.claim AND delay > '0') IS TRUE;
    PERFORM @schema@.put_back(id, claim, coalesce(delay, '0'));
END $$;

-- Counts an attempt. Call it after rolling the handler's transaction back.
--
-- With `retry_for`, it gives up once the row's tries and the waits between them add up to that. Time that the row
-- spends paused, postponed or behind a backlog does not count.
CREATE OR REPLACE FUNCTION @schema@.fail(
    id bigint, claim uuid, error text, reason text DEFAULT 'handler_failed',
    max_attempts integer DEFAULT NULL, retry_base interval DEFAULT NULL, retry_for interval DEFAULT NULL
) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    m @schema@.inbox;
    moment timestamptz := clock_timestamp();
BEGIN
    IF (reason IN ('handler_failed', 'undecodable')) IS NOT TRUE THEN
        PERFORM @schema@.reject('reason', 'must be handler_failed or undecodable');
    END IF;
    UPDATE @schema@.inbox i
    SET claim = NULL, suspect = false, attempts = attempts + 1, error = left(coalesce(fail.error, ''), 2000),
        claimed_at = moment, retry_for = fail.retry_for,
        (run_at, retried_for) = (
            SELECT moment + wait, used + wait
            FROM (SELECT moment - claimed_at + CASE WHEN attempts > 0 THEN coalesce(retried_for, '0') ELSE '0' END) u (used),
                LATERAL (SELECT least(@schema@.backoff(attempts + 1, retry_base), fail.retry_for - used) OFFSET 0) w (wait))
    WHERE i.id = fail.id AND (i.claim = fail.claim) IS TRUE RETURNING * INTO m;
    IF m.waits_for IS NOT NULL THEN
        PERFORM @schema@.leave_line(m);
    END IF;
    IF retry_for IS NOT NULL AND m.run_at <= moment
        OR m.attempts >= coalesce(max_attempts, (SELECT s.max_attempts FROM @schema@.service s WHERE retry_for IS NULL))
    THEN
        PERFORM @schema@.give_up(m, reason);
    END IF;
END $$;
