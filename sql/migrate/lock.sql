-- Locks the tables that a migration alters, and keeps no writer waiting for more than about a second.
DO $$
DECLARE
    -- The owner's writers do not use these. Holding them stops the workers and the relay, whose
    -- transactions would otherwise keep the other tables busy.
    background text[] := '{handler,lease}';
    shared text[] := '{@tables@}';
    -- If a writer and we wait for each other, we must give up before PostgreSQL would end the writer.
    deadlock_ms integer := (SELECT setting FROM pg_settings WHERE name = 'deadlock_timeout');
    first_wait_ms integer := greatest(1, least(deadlock_ms, 1000) / 2);
    later_wait_ms integer := greatest(1, least(deadlock_ms, 1000) / 4 / cardinality(shared));
    relations regclass[] := ARRAY(SELECT '@schema@.' || name FROM unnest(background || shared) name);
    holders text[];
    blocker integer;
    deadline timestamptz := clock_timestamp() + interval '10 seconds';
    wanted text[];
    target text;
BEGIN
    -- A request for a lock makes all later ones wait behind it. So first let the transactions that
    -- hold these tables end by themselves. A long one, such as a backup, then disturbs nobody.
    LOOP
        SELECT array_agg(virtualtransaction), min(pid) INTO holders, blocker FROM pg_locks
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND relation = ANY (relations)
          AND granted AND mode <> 'ShareUpdateExclusiveLock' AND pid IS DISTINCT FROM pg_backend_pid()
          AND (holders IS NULL OR virtualtransaction = ANY (holders));
        EXIT WHEN holders IS NULL;
        IF clock_timestamp() > deadline THEN
            RAISE 'outbox: the migration waits for a long transaction or a backup (process %): let it end',
                blocker USING ERRCODE = 'lock_not_available';
        END IF;
        PERFORM pg_sleep(0.02);
    END LOOP;

    -- This mode blocks no writer, and autovacuum gives way to it after the deadlock timeout.
    PERFORM set_config('lock_timeout', '10s', true);
    EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', array_to_string(relations, ', '));

    deadline := clock_timestamp() + interval '10 seconds';
    FOR stage IN 1 .. 2 LOOP
        wanted := CASE stage WHEN 1 THEN background ELSE shared END;
        LOOP
            BEGIN
                -- The first lock may take most of the time. Others are free by then, unless their holder waits for us.
                PERFORM set_config('lock_timeout', first_wait_ms::text, true);
                FOREACH target IN ARRAY wanted LOOP
                    EXECUTE format('LOCK @schema@.%I', target);
                    PERFORM set_config('lock_timeout', later_wait_ms::text, true);
                END LOOP;
                EXIT;
            EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                IF clock_timestamp() > deadline THEN
                    RAISE 'outbox: the migration cannot lock the busy table @schema@.%: try at a quieter time',
                        target USING ERRCODE = 'lock_not_available';
                END IF;
                -- This try's locks are free again. Writers seem to take that table first, so do the same next time.
                wanted := target || array_remove(wanted, target);
                PERFORM pg_sleep(0.1 + 0.2 * random());
            END;
        END LOOP;
    END LOOP;
    -- Any further wait would come on top of the writers' own.
    PERFORM set_config('lock_timeout', '100ms', true);
END $$;
