-- Repairs what a move of the database, or a jump of its clock, leaves behind.

-- Logical replication copies rows, but not sequences. So they start again at 1, and issue numbers that are taken.
--
-- This raises each sequence that is behind. It only reads a few rows unless one is. It runs as the owner,
-- since `setval` needs a right that the documented grants do not give.
CREATE OR REPLACE FUNCTION @schema@.repair_sequences() RETURNS SETOF text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp @indexes_only@ @brief_waits@ AS $$
DECLARE
    -- Writers go on meanwhile, and the sequence must not be set back behind them.
    margin CONSTANT integer := 10000;
    counter record;
    issued bigint;
    highest bigint;
BEGIN
    FOR counter IN
        SELECT ('@schema@.' || name)::regclass AS name, all_values, sample FROM (VALUES
            ('inbox_id_seq', 'SELECT id FROM @schema@.inbox', (SELECT max(id) FROM @schema@.inbox)),
            ('alert_id_seq', 'SELECT id FROM @schema@.alert', (SELECT max(id) FROM @schema@.alert)),
            ('dropped_id_seq', 'SELECT id FROM @schema@.dropped', (SELECT max(id) FROM @schema@.dropped)),
            ('dead_letter_id_seq', 'SELECT id FROM @schema@.dead_letter', (SELECT max(id) FROM @schema@.dead_letter)),
            -- No index has the highest value of these, so a sample stands in.
            ('saga_history_line_seq', 'SELECT line FROM @schema@.saga_history',
                (SELECT max(line) FROM (SELECT line FROM @schema@.saga_history ORDER BY saga_id LIMIT 1000) h)),
            ('parked_turn', 'SELECT turn FROM @schema@.parked',
                (SELECT max(turn) FROM (SELECT turn FROM @schema@.parked ORDER BY position DESC LIMIT 1000) p)),
            ('message_position_seq',
                'SELECT position FROM @schema@.message UNION ALL SELECT position FROM @schema@.parked', greatest(
                (SELECT max(position) FROM @schema@.parked),
                (SELECT max(position) FROM @schema@.message WHERE due = '-infinity'),
                (SELECT max(position) FROM (SELECT position FROM @schema@.message ORDER BY due DESC LIMIT 1000) m)))
        ) every_sequence (name, all_values, sample)
    LOOP
        issued := coalesce(pg_sequence_last_value(counter.name), 0);
        CONTINUE WHEN (counter.sample > issued) IS NOT TRUE;
        IF counter.name = '@schema@.message_position_seq'::regclass THEN
            -- An open transaction may have a low position, which could not be renumbered. Writers wait
            -- behind this request, so it gives up soon.
            PERFORM set_config('lock_timeout', '200ms', true);
            LOCK @schema@.message IN SHARE ROW EXCLUSIVE MODE;
            issued := coalesce(pg_sequence_last_value(counter.name), 0);
        END IF;
        EXECUTE format('SELECT max(value) FROM (%s) v (value)', counter.all_values) INTO highest;
        PERFORM setval(counter.name, highest + issued + margin);
        IF counter.name = '@schema@.message_position_seq'::regclass THEN
            PERFORM @schema@.renumber_messages(issued + margin, highest);
        END IF;
        RETURN NEXT counter.name;
    END LOOP;
END $$;

-- Messages that were enqueued after the move have the lowest positions, and would overtake older ones of
-- their keys. This moves them behind the `highest` position from before the move.
CREATE OR REPLACE FUNCTION @schema@.renumber_messages(last_issued bigint, highest bigint)
RETURNS void LANGUAGE sql AS $$
    WITH overtaking AS (
        DELETE FROM @schema@.message WHERE position <= least(last_issued, highest - 1) AND created_at > (
            SELECT created_at FROM @schema@.message WHERE position = highest
            UNION ALL SELECT created_at FROM @schema@.parked WHERE position = highest LIMIT 1)
        RETURNING *
    ), their_calls AS (
        UPDATE @schema@.saga_call SET position = position + highest
        WHERE (position, message_id) IN (SELECT position, message_id FROM overtaking)
    ), their_delays AS (
        UPDATE @schema@.delayed SET place = place + highest
        WHERE NOT is_in_inbox AND (due, place) IN (SELECT due, position FROM overtaking)
    )
    INSERT INTO @schema@.message (due, position, created_at, mandatory, message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload)
    OVERRIDING SYSTEM VALUE
    SELECT due, position + highest, created_at, mandatory, message_id, name, exchange, routing_key,
        ordering_key, content_type, headers, properties, payload
    FROM overtaking
$$;

-- Whether rows were written while the clock was ahead of where it is now. Workers write the time every second.
CREATE OR REPLACE FUNCTION @schema@.has_future_times() RETURNS boolean LANGUAGE sql @brief_waits@ AS $$
    SELECT greatest((SELECT max(seen_at) FROM @schema@.handler), (SELECT barrier_horizon FROM @schema@.service),
        (SELECT since FROM @schema@.recurring ORDER BY look_at DESC LIMIT 1)) > clock_timestamp() + interval '5 seconds'
$$;

-- Work that was scheduled while the clock was ahead would wait until the clock gets there again. This brings it
-- forward, in one range of each table's pages. Returns where the next range starts, or NULL after the last.
--
-- A time that a caller chose, such as a `deliver_at`, stays as it is. It fails if it finds a row locked,
-- since waiting could deadlock with a user's transaction.
CREATE OR REPLACE FUNCTION @schema@.repair_future_times(first_page bigint) RETURNS bigint
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan @brief_waits@ AS $$
DECLARE
    end_page bigint := first_page + 500;
    low tid := format('(%s,0)', first_page);
    high tid := format('(%s,0)', end_page);
    future timestamptz := clock_timestamp() + interval '5 seconds';
    longest_backoff interval := (SELECT greatest(retry_base, '5 minutes') FROM @schema@.service);
BEGIN
    UPDATE @schema@.inbox
    SET run_at = CASE
            WHEN run_at IS NULL OR run_at <= future THEN run_at
            -- Its worker may be alive, and then renews the claim within this time.
            WHEN claim IS NOT NULL THEN least(run_at, now() + interval '1 minute')
            WHEN waits_for IS NOT NULL THEN now()
            WHEN claimed_at > future AND run_at >= claimed_at THEN run_at - (claimed_at - now())
            WHEN claimed_at IS NULL AND (due_at IS NOT NULL OR run_at < received_at + interval '1 second') THEN now()
            ELSE run_at END,
        received_at = least(received_at, now()),
        claimed_at = CASE WHEN claimed_at > future THEN now() ELSE claimed_at END,
        due_at = CASE WHEN due_at > future THEN now() ELSE due_at END
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.inbox
        WHERE ctid >= low AND ctid < high
          AND greatest(received_at, claimed_at, due_at,
              CASE WHEN waits_for IS NOT NULL OR claimed_at IS NULL AND due_at IS NOT NULL THEN run_at END) > future
        FOR UPDATE NOWAIT));

    UPDATE @schema@.parked SET retry_at = now() WHERE ctid >= low AND ctid < high AND retry_at > future + longest_backoff;
    -- These are plain consumers' retries, whose delay is ours.
    UPDATE @schema@.message SET due = future, xact = DEFAULT
    WHERE ctid >= low AND ctid < high AND created_at > future AND due > future AND headers ? 'outbox-attempt';
    UPDATE @schema@.dead_letter SET announce_at = now() WHERE ctid >= low AND ctid < high AND announce_at > future;

    WITH ahead AS (
        SELECT id, created_at, updated_at FROM @schema@.saga
        WHERE ctid >= low AND ctid < high AND greatest(created_at, updated_at) > future FOR UPDATE NOWAIT
    ), waits AS (
        -- The whole saga's deadline was set at its start, and any other at its last move.
        UPDATE @schema@.saga_call c SET deadline = deadline - (set_at - now())
        FROM ahead, LATERAL (VALUES (true, created_at), (false, updated_at)) kind (is_whole_saga, set_at)
        WHERE c.saga_id = ahead.id AND (c.step = '') = is_whole_saga AND c.timeout IS NULL
          AND set_at > future AND deadline > set_at - interval '1 second'
    )
    UPDATE @schema@.saga s SET created_at = least(s.created_at, now()), updated_at = least(s.updated_at, now())
    FROM ahead WHERE s.id = ahead.id;
    UPDATE @schema@.saga_call
    SET deadline = now() + CASE WHEN held_since IS NULL THEN timeout ELSE '0' END,
        first_sent = CASE WHEN first_sent > future THEN now() ELSE first_sent END
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.saga_call
        WHERE ctid >= low AND ctid < high AND deadline > future + CASE WHEN held_since IS NULL THEN timeout ELSE '0' END
        FOR UPDATE NOWAIT));

    IF EXISTS (
        SELECT FROM unnest('{inbox,parked,message,dead_letter,saga,saga_call}'::text[]) name
        WHERE pg_relation_size('@schema@.' || name) / current_setting('block_size')::integer > end_page)
    THEN
        RETURN end_page;
    END IF;
    UPDATE @schema@.recurring SET since = now(), look_at = now() WHERE since > future;
    UPDATE @schema@.waiting_call SET next_notice_at = now() WHERE next_notice_at > future + interval '5 minutes';
    -- These two come last, since has_future_times looks at them.
    UPDATE @schema@.handler SET seen_at = now(), since = least(since, now()) WHERE seen_at > future;
    -- Retention has run by the wrong clock, so any step from before now may have lost its record.
    UPDATE @schema@.service SET barrier_horizon = now() WHERE barrier_horizon > now();
    RETURN NULL;
END $$;
