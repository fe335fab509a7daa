-- Begins the migration to version @version@ of a schema that exists.
SET LOCAL statement_timeout = 0;
DO $$
DECLARE
    owner name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = '@schema@.migration'::regclass);
BEGIN
    IF (SELECT max(version) FROM @schema@.migration) <> @version@ - 1 THEN
        RAISE 'outbox: the schema is not at version %: print the script again, to go on from where it is',
            @version@ - 1;
    END IF;
    -- New objects must belong to the schema's owner, also when an administrator migrates.
    IF owner <> current_user THEN
        PERFORM set_config('role', owner, true);
    END IF;
END $$;
