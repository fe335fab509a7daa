-- Delivery with no broker, to the services that have their schemas in this database.
--
-- Neighbours may be of different releases. So `bindings` and `accept` keep their names, arguments and results.

-- What a broker would know of this service.
CREATE OR REPLACE FUNCTION @schema@.bindings(
    OUT service text, OUT queue text, OUT has_broker boolean, OUT exchanges text[], OUT patterns text[]
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT s.name, s.queue, s.has_broker IS TRUE INTO STRICT service, queue, has_broker FROM @schema@.service s;
    SELECT coalesce(array_agg(exchange), '{}'), coalesce(array_agg(pattern), '{}') INTO exchanges, patterns
    FROM (SELECT DISTINCT exchange, pattern FROM @schema@.subscription WHERE wanted) bound;
END $$;

-- Every service in this database, this one included.
--
-- Anyone who may create a schema can make it look like ours. Its functions would then run with the relay's rights,
-- and see its messages. So a schema is trusted only if its owner may write our inbox anyway.
CREATE OR REPLACE FUNCTION @schema@.neighbours() RETURNS TABLE (
    its_schema text, is_trusted boolean, error text, service text, queue text, has_broker boolean, exchanges text[],
    patterns text[]
) LANGUAGE plpgsql STABLE SET lock_timeout = '20ms' AS $$
BEGIN
    FOR its_schema, is_trusted IN
        SELECT nspname, has_table_privilege(nspowner, '@schema@.inbox'::regclass, 'INSERT') FROM pg_namespace n
        WHERE n.oid IN (
            SELECT pronamespace FROM pg_proc WHERE proname = 'installed_version'
            INTERSECT SELECT pronamespace FROM pg_proc WHERE proname = 'bindings')
    LOOP
        SELECT NULL, NULL, NULL, NULL, NULL, NULL INTO error, service, queue, has_broker, exchanges, patterns;
        IF is_trusted THEN
            BEGIN
                EXECUTE format('SELECT * FROM %I.bindings()', its_schema)
                INTO service, queue, has_broker, exchanges, patterns;
            EXCEPTION WHEN OTHERS THEN
                error := SQLERRM;
            END;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;
