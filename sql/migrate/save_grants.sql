-- Notes which tables and functions exist, and who may execute each function, for restore_grants.sql.
DO $$
BEGIN
    PERFORM set_config('outbox.old_objects', ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = '@schema@'::regnamespace
        UNION ALL SELECT oid FROM pg_proc WHERE pronamespace = '@schema@'::regnamespace)::text, true);
    PERFORM set_config('outbox.old_grants',
        jsonb_agg(DISTINCT jsonb_build_object('name', proname, 'grantee', grantee))::text, true)
    FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
    -- A trigger function is not called by name, so it tells nothing about who uses the schema.
    WHERE pronamespace = '@schema@'::regnamespace AND prorettype <> 'trigger'::regtype;
END $$;
