-- Withdrawing delayed messages.
--
-- A delayed message has a row in `delayed`, and whoever deletes that row decides. If `withdraw` does, it deletes
-- the message too. If the relay does, it goes on to publish the message. The relay never waits for such a row,
-- since the transaction that has it locked may stay open.
--
-- A delayed command to the service itself waits in the inbox. It can be withdrawn until it is due.

CREATE OR REPLACE FUNCTION @schema@.put_delayed(
    due timestamptz, mandatory boolean, message_id text, name text, exchange text, routing_key text,
    ordering_key text, content_type text, headers jsonb, properties jsonb, payload bytea
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH stored AS (
        INSERT INTO @schema@.message (due, mandatory, message_id, name, exchange, routing_key, ordering_key,
            content_type, headers, properties, payload)
        VALUES (due, mandatory, message_id, name, exchange, routing_key, ordering_key,
            content_type, headers, properties, payload)
        RETURNING position)
    INSERT INTO @schema@.delayed (due, place, is_in_inbox, message_id) SELECT due, position, false, message_id FROM stored;
END $$;

-- Returns whether the message was still there.
CREATE OR REPLACE FUNCTION @schema@.delete_delayed(d @schema@.delayed) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    command record;
BEGIN
    IF NOT d.is_in_inbox THEN
        DELETE FROM @schema@.message WHERE due = d.due AND position = d.place AND message_id = d.message_id;
        RETURN FOUND;
    END IF;
    -- A crash can lose a claim, so a command that is due may have run though it shows none.
    DELETE FROM @schema@.inbox
    WHERE id = d.place AND (message_id = d.message_id AND claimed_at IS NULL AND run_at > clock_timestamp()) IS TRUE
    RETURNING sender, name INTO command;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- Its id may be used again.
    DELETE FROM @schema@.seen WHERE sender = command.sender AND message_id = d.message_id AND name IN (command.name, '');
    RETURN true;
END $$;

-- Returns whether it came in time: then the message is never delivered, provided that this transaction commits.
CREATE OR REPLACE FUNCTION @schema@.withdraw(message_id text) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    d @schema@.delayed;
    is_withdrawn boolean;
BEGIN
    PERFORM @schema@.check_name('message_id', message_id);
    -- The DELETE may wait for a transaction that reschedules the message, and then misses the new row.
    WHILE (SELECT true FROM @schema@.delayed own WHERE own.message_id = withdraw.message_id LIMIT 1) LOOP
        FOR d IN DELETE FROM @schema@.delayed own WHERE own.message_id = withdraw.message_id RETURNING * LOOP
            is_withdrawn := @schema@.delete_delayed(d) AND is_withdrawn IS NOT FALSE;
        END LOOP;
    END LOOP;
    RETURN is_withdrawn IS TRUE;
END $$;

-- The relay takes messages in two ways. If one passed over a row that the other had locked, a key's messages
-- could change places. So they take turns. The first half of this lock spells "outb".
CREATE OR REPLACE FUNCTION @schema@.wait_for_turn_to_take() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock(1869968482, hashtext('@schema@.delayed'));

-- The relay has read these delayed messages. Returns the positions of those that it may publish.
CREATE OR REPLACE FUNCTION @schema@.take_delayed(fence bigint, dues timestamptz[], positions bigint[])
RETURNS SETOF bigint LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
BEGIN
    -- If a crash lost this, a message that has been published could still be withdrawn.
    PERFORM @schema@.check_fence(fence), @schema@.commit_durably(), @schema@.wait_for_turn_to_take();
    DELETE FROM @schema@.delayed WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM @schema@.delayed d
                WHERE d.due = read.due AND place = read.position AND NOT is_in_inbox FOR UPDATE SKIP LOCKED)
        FROM unnest(dues, positions) read (due, position)));
    RETURN QUERY SELECT read.position FROM unnest(dues, positions) read (due, position)
    WHERE (SELECT true FROM @schema@.message m WHERE m.due = read.due AND m.position = read.position)
      AND (SELECT true FROM @schema@.delayed d WHERE d.due = read.due AND place = read.position AND NOT is_in_inbox) IS NULL;
END $$;

-- The relay reads past a message that is being withdrawn. If that rolls back, this takes the message, and makes
-- it look newly committed, so that the relay finds it behind its cursor.
--
-- It first clears the rows of due commands to the service itself, and returns whether more of those are left.
CREATE OR REPLACE FUNCTION @schema@.take_overdue(not_after timestamptz)
RETURNS boolean LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    max_rows CONSTANT integer := 5000;
    -- The relay's reader usually gets there first.
    moment timestamptz := least(now(), not_after) - interval '100 milliseconds';
    cleared integer;
BEGIN
    DELETE FROM @schema@.delayed WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.delayed WHERE is_in_inbox AND due < moment
        ORDER BY due LIMIT max_rows FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS cleared = ROW_COUNT;
    PERFORM @schema@.wait_for_turn_to_take();
    WITH taken AS (
        DELETE FROM @schema@.delayed WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @schema@.delayed WHERE NOT is_in_inbox AND due < moment
            ORDER BY due LIMIT 1000 FOR UPDATE SKIP LOCKED))
        RETURNING *)
    UPDATE @schema@.message SET xact = DEFAULT WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM @schema@.message m WHERE m.due = taken.due AND position = place)
        FROM taken));
    IF FOUND THEN
        PERFORM @schema@.commit_durably();
    END IF;
    RETURN cleared = max_rows;
END $$;
