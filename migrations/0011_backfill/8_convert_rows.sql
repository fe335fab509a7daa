-- Passes the old rows through the triggers of migration 10, in small transactions.
DO $$
DECLARE
    after_id bigint := 0;
    after_step text := '';
    ids bigint[];
    steps text[];
    busy_rounds integer := 0;
BEGIN
    LOOP
        -- A batch holds row locks, so it must not wait long for another.
        PERFORM set_config('lock_timeout', '100ms', true), set_config('enable_seqscan', 'off', true),
            set_config('enable_sort', 'off', true), set_config('jit', 'off', true);
        IF after_id IS NOT NULL THEN
            ids := ARRAY(
                SELECT id FROM @schema@.inbox
                WHERE id > after_id
                  AND (call IS NOT NULL AND typed_call IS NULL OR saga_id IS NOT NULL AND event_kind IS NULL)
                ORDER BY id LIMIT 200);
        END IF;
        IF after_step IS NOT NULL THEN
            steps := ARRAY(
                SELECT step FROM @schema@.barrier
                WHERE step >= after_step AND (command).call IS NOT NULL AND (saved_command).sender IS NULL
                ORDER BY step LIMIT 200);
        END IF;
        EXIT WHEN ids = '{}' AND steps = '{}';
        BEGIN
            UPDATE @schema@.inbox SET event_kind = event_kind WHERE id = ANY (ids);
            UPDATE @schema@.barrier SET saved_command = saved_command WHERE step = ANY (steps);
            -- After an empty batch these are NULL: that table is done.
            after_id := ids[cardinality(ids)];
            after_step := steps[cardinality(steps)];
            busy_rounds := 0;
        EXCEPTION WHEN lock_not_available OR deadlock_detected OR serialization_failure THEN
            busy_rounds := busy_rounds + 1;
            IF busy_rounds > 100 THEN
                RAISE;
            END IF;
            PERFORM pg_sleep(0.1);
        END;
        COMMIT;
    END LOOP;
END $$;
