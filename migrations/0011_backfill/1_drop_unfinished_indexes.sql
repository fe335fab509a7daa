-- An index build that was interrupted leaves an invalid index, which IF NOT EXISTS would take for finished.
DO $$
DECLARE
    unfinished record;
BEGIN
    -- The checks below must see what commits while they wait, whatever the role's default isolation is.
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    PERFORM set_config('lock_timeout', '300ms', true);
    FOR unfinished IN
        SELECT indexrelid::regclass AS index, indrelid::regclass AS its_table FROM pg_index
        WHERE indexrelid IN (
            SELECT to_regclass('@schema@.' || name)
            FROM unnest(
                '{seen_identity,inbox_key_tail,inbox_age,inbox_unlinked,saga_call_due,saga_children}'::text[]) name)
          AND NOT indisvalid
    LOOP
        -- An index is also invalid while another session builds it. That session holds this lock.
        EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', unfinished.its_table);
        -- It lets go of the lock just before it commits the change that makes the index valid.
        WHILE EXISTS (SELECT FROM pg_index JOIN pg_locks ON transactionid = pg_index.xmax
                      WHERE indexrelid = unfinished.index)
        LOOP
            PERFORM pg_sleep(0.02);
        END LOOP;
        IF EXISTS (SELECT FROM pg_index WHERE indexrelid = unfinished.index AND NOT indisvalid) THEN
            EXECUTE format('DROP INDEX %s', unfinished.index);
        END IF;
    END LOOP;
END $$;
