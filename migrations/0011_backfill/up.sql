-- Confirms that the numbered steps in this folder have finished. Programs of version 9 keep running.
--
-- psql goes on after an error, so a step may have failed unnoticed.

UPDATE @schema@.migration SET serves = 9 WHERE version = 11;

DO $$
BEGIN
    IF EXISTS (
            SELECT FROM unnest(
                '{seen_identity,inbox_key_tail,inbox_age,inbox_unlinked,saga_call_due,saga_children}'::text[]) name
            WHERE NOT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass('@schema@.' || name) AND indisvalid))
        OR EXISTS (SELECT FROM @schema@.inbox
                   WHERE call IS NOT NULL AND typed_call IS NULL OR saga_id IS NOT NULL AND event_kind IS NULL)
        OR EXISTS (SELECT FROM @schema@.barrier WHERE (command).call IS NOT NULL AND (saved_command).sender IS NULL)
    THEN
        RAISE 'outbox: an index build or a backfill has not finished: migrate again, and it goes on from here'
            USING ERRCODE = 'lock_not_available';
    END IF;
END $$;
