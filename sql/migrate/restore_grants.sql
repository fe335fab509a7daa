-- Whoever could use the schema before the migration can use it afterwards, and nobody else.
--
-- A function that was created again gets the grants that it had. A new function is called by the
-- others, so it goes to every role that could execute one of them. A new table or sequence gets the
-- grants of the inbox, or of its sequence.
DO $$
DECLARE
    old_objects oid[] := current_setting('outbox.old_objects');
    old_grants jsonb := current_setting('outbox.old_grants');
    statement text;
BEGIN
    FOR statement IN
        WITH old_grant AS (
            SELECT * FROM jsonb_to_recordset(old_grants) g (name name, grantee oid)
        ), new_function AS (
            SELECT oid::regprocedure AS signature, proname FROM pg_proc
            WHERE pronamespace = '@schema@'::regnamespace AND oid <> ALL (old_objects)
        ), wanted (privilege, object, grantee) AS (
            SELECT 'EXECUTE', 'FUNCTION ' || signature, grantee FROM new_function
            JOIN old_grant ON name = proname OR proname NOT IN (SELECT name FROM old_grant)
            UNION
            SELECT privilege_type,
                CASE created.relkind WHEN 'S' THEN 'SEQUENCE ' ELSE 'TABLE ' END || created.oid::regclass,
                grantee
            FROM pg_class created JOIN pg_class model USING (relnamespace, relkind), aclexplode(model.relacl)
            WHERE model.oid IN ('@schema@.inbox'::regclass, '@schema@.inbox_id_seq'::regclass)
              AND created.oid <> ALL (old_objects)
        )
        SELECT format('GRANT %s ON %s TO %s', privilege, object,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM wanted
        UNION ALL
        SELECT format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', signature) FROM new_function
        WHERE ('FUNCTION ' || signature, 0) NOT IN (SELECT object, grantee FROM wanted)
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
