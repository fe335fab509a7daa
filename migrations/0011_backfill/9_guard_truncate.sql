-- Gives the tables that are protected already their TRUNCATE trigger, one table to a transaction.
--
-- These are the owner's tables. One that this role may not alter, or that stays busy, is left out:
-- `outbox-relay doctor` names it.
DO $$
DECLARE
    protected regclass;
BEGIN
    FOREACH protected IN ARRAY ARRAY(
        SELECT tgrelid FROM pg_trigger WHERE tgfoid = '@schema@.guard()'::regprocedure
        EXCEPT SELECT tgrelid FROM pg_trigger WHERE tgfoid = '@schema@.guard_truncate()'::regprocedure)
    LOOP
        FOR try IN 1 .. 20 LOOP
            BEGIN
                PERFORM set_config('lock_timeout', '300ms', true);
                EXECUTE format('CREATE OR REPLACE TRIGGER outbox_guard_truncate AFTER TRUNCATE ON %s
                    EXECUTE FUNCTION @schema@.guard_truncate()', protected);
                EXIT;
            EXCEPTION
                WHEN lock_not_available THEN PERFORM pg_sleep(0.5);
                WHEN insufficient_privilege THEN EXIT;
            END;
        END LOOP;
        COMMIT;
    END LOOP;
END $$;
