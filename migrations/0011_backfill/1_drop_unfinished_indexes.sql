-- An index build that was interrupted leaves an invalid index, which IF NOT EXISTS would take for finished.
DO $$
DECLARE
    unfinished record;
BEGIN
    PERFORM set_config('lock_timeout', '300ms', true);
    FOR unfinished IN
        SELECT indexrelid::regclass AS index, indrelid::regclass AS its_table FROM pg_index
        WHERE indexrelid IN (to_regclass('@schema@.seen_identity'), to_regclass('@schema@.inbox_key_tail'))
          AND NOT indisvalid
    LOOP
        -- An index is also invalid while another session builds it. That session holds this lock.
        EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', unfinished.its_table);
        IF EXISTS (SELECT FROM pg_index WHERE indexrelid = unfinished.index AND NOT indisvalid) THEN
            EXECUTE format('DROP INDEX %s', unfinished.index);
        END IF;
    END LOOP;
END $$;
