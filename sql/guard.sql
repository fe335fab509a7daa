-- Protected tables: their rows can be locked, and triggers make every writer respect those locks.
--
-- The triggers run as the schema's owner, so that a protected table's writers need no rights on our
-- schema. Any role that can see the schema may attach them to a table of its own, as `protect` does.
-- So nothing here may run code that a table's owner controls. In particular, `to_jsonb` runs a type's
-- cast to json, and an assignment runs casts and domain checks. Both are used on built-in types only.

CREATE OR REPLACE FUNCTION @schema@.is_built_in(a_type oid) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN a_type < 16384;

-- The table that a row belongs to, past any partition.
CREATE OR REPLACE FUNCTION @schema@.table_of(a_row anyelement)
RETURNS regclass LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN (SELECT coalesce(pg_partition_root(typrelid), typrelid::regclass) FROM pg_type WHERE oid = pg_typeof(a_row));
END $$;

CREATE OR REPLACE FUNCTION @schema@.key_of(a_table regclass) RETURNS name[] LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT attname FROM pg_attribute WHERE attrelid = a_table AND attnum = key)
        FROM pg_index, unnest(indkey[0:indnkeyatts - 1]) key WHERE indrelid = a_table AND indisprimary);
END $$;

-- An SQL expression that gives what `to_jsonb` would for a value of this type, but runs no cast.
CREATE OR REPLACE FUNCTION @schema@.json_expression(value text, a_type oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    t pg_type;
BEGIN
    IF @schema@.is_built_in(a_type) THEN
        RETURN format('to_jsonb(%s)', value);
    END IF;
    SELECT * INTO t FROM pg_type WHERE oid = a_type;
    RETURN CASE
        WHEN t.typtype = 'd' THEN @schema@.json_expression(value, t.typbasetype)
        WHEN t.typtype = 'c' THEN format('jsonb_build_object(%s)', (
            SELECT string_agg(format('%L, %s', attname,
                @schema@.json_expression(format('(%s).%I', value, attname), atttypid)), ', ')
            FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped))
        WHEN t.typsubscript = 'array_subscript_handler'::regproc THEN format(
            'to_jsonb(ARRAY(SELECT %s FROM (SELECT unnest(%s)) items (item)))',
            @schema@.json_expression('item', t.typelem), value)
        -- Only a superuser can write a type's output function.
        ELSE format('to_jsonb(concat(%s))', value) END;
END $$;

-- A row's name as a resource, such as `public.accounts[7]`. It must not depend on a session's settings.
-- It reads only the key's columns: others may be large, or hold JSON that jsonb refuses.
CREATE OR REPLACE FUNCTION @schema@.resource_of(a_row anyelement) RETURNS text LANGUAGE plpgsql STABLE @indexes_only@
SET timezone = 'UTC' SET bytea_output = 'hex' SET intervalstyle = 'iso_8601' SET extra_float_digits = 1
SET datestyle = 'ISO' AS $$
DECLARE
    a_table regclass := @schema@.table_of(a_row);
    key_columns text;
    key text;
BEGIN
    SELECT string_agg(@schema@.json_expression(format('($1).%I', attname), atttypid), ', ' ORDER BY ordinality)
    INTO key_columns
    FROM unnest(@schema@.key_of(a_table)) WITH ORDINALITY k (name)
    JOIN pg_attribute ON attrelid = a_table AND attname = k.name;
    IF key_columns IS NOT NULL THEN
        EXECUTE format('SELECT jsonb_build_array(%s)::text', key_columns) INTO key USING a_row;
    END IF;
    RETURN @schema@.table_name(a_table) || key;
END $$;

CREATE OR REPLACE FUNCTION @schema@.table_name(a_table regclass) RETURNS text LANGUAGE sql STABLE
RETURN (pg_identify_object('pg_class'::regclass, a_table, 0)).identity;

-- The lock that another saga has on this row, as of the caller's snapshot. All NULL if there is none.
CREATE OR REPLACE FUNCTION @schema@.lock_on(a_row anyelement)
RETURNS @schema@.lock LANGUAGE plpgsql STABLE @indexes_only@ AS $$
DECLARE
    wanted text := @schema@.resource_of(a_row);
BEGIN
    RETURN (SELECT l FROM @schema@.lock l
        WHERE resource = wanted AND saga_id::text IS DISTINCT FROM @schema@.acting_saga());
END $$;

-- Locks a row of a protected table: SELECT outbox.lock_row(a) FROM accounts a WHERE id = 7.
CREATE OR REPLACE FUNCTION @schema@.lock_row(a_row anyelement) RETURNS boolean LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    a_table regclass := @schema@.table_of(a_row);
    version_column text := (SELECT convert_from(rtrim(tgargs, '\x00'), 'UTF8') FROM pg_trigger
        WHERE tgrelid = a_table AND tgname = 'outbox_guard' AND tgenabled <> 'D'
          AND tgfoid = '@schema@.guard'::regproc);
BEGIN
    IF version_column IS NULL THEN
        PERFORM @schema@.reject(a_table::text,
            format('is not protected, so its locks would stop nobody: run SELECT @schema@.protect(%L)', a_table));
    END IF;
    -- The trigger raises the version, so a writer with an older snapshot conflicts.
    EXECUTE format('UPDATE %s t SET %2$I = t.%2$I WHERE %3$s', a_table, version_column,
        (SELECT string_agg(format('t.%1$I = ($1).%1$I', key), ' AND ') FROM unnest(@schema@.key_of(a_table)) key))
            USING a_row;
    PERFORM @schema@.take_lock(@schema@.resource_of(a_row));
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION @schema@.guard() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp @indexes_only@ AS $$
DECLARE
    resources text[] := ARRAY[CASE WHEN TG_OP <> 'INSERT' THEN @schema@.resource_of(OLD) END,
                              CASE WHEN TG_OP <> 'DELETE' THEN @schema@.resource_of(NEW) END];
    held @schema@.lock;
    old_version bigint;
    new_version bigint;
BEGIN
    -- Another saga's lock sorts before our own.
    SELECT * INTO held FROM @schema@.lock WHERE resource = ANY (resources)
    ORDER BY saga_id::text IS NOT DISTINCT FROM @schema@.acting_saga() LIMIT 1;
    IF FOUND AND held.saga_id::text IS DISTINCT FROM @schema@.acting_saga() THEN
        PERFORM @schema@.raise_locked(held.resource, held.saga_name, held.saga_id);
    ELSIF TG_OP = 'DELETE' THEN
        IF FOUND AND @schema@.acting_stage() = 'do' THEN
            PERFORM @schema@.reject(held.resource,
                'is locked, and others would see it gone before its saga ends: mark it as deleted instead');
        END IF;
        RETURN OLD;
    ELSIF TG_OP = 'UPDATE' THEN
        IF NOT EXISTS (
            SELECT FROM pg_attribute
            WHERE attrelid = TG_RELID AND attname = TG_ARGV[0]::name AND @schema@.is_built_in(atttypid))
        THEN
            PERFORM @schema@.reject(@schema@.table_name(TG_RELID), format(
                'has no integer or bigint column %I any more: run @schema@.protect again, with its version column',
                TG_ARGV[0]));
        END IF;
        EXECUTE format('SELECT ($1).%1$I, ($2).%1$I', TG_ARGV[0]) INTO old_version, new_version USING OLD, NEW;
        IF new_version <= old_version THEN
            RETURN jsonb_populate_record(NEW, jsonb_build_object(TG_ARGV[0], old_version + 1));
        END IF;
    END IF;
    RETURN NEW;
END $$;

-- Refuses to empty a table, or one of its partitions, while any of the table's rows is locked.
-- It runs after the TRUNCATE, so one that also empties our table `lock`, as a test cleaner's does, passes.
CREATE OR REPLACE FUNCTION @schema@.guard_truncate() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    whole_table text := @schema@.table_name(coalesce(pg_partition_root(TG_RELID), TG_RELID::regclass));
    held @schema@.lock;
BEGIN
    SELECT * INTO held FROM @schema@.lock WHERE starts_with(resource, whole_table || '[') LIMIT 1;
    IF FOUND THEN
        PERFORM @schema@.raise_locked(held.resource, held.saga_name, held.saga_id);
    -- TRUNCATE also removes rows that were locked after the transaction's snapshot was taken.
    ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM @schema@.reject(whole_table,
            'is protected, and this snapshot may miss its locks: truncate it at READ COMMITTED');
    END IF;
    RETURN NULL;
END $$;

-- Makes every writer of a table raise its version and respect its locks. Safe to run twice.
CREATE OR REPLACE FUNCTION @schema@.protect(a_table regclass, version_column name DEFAULT 'version')
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    part regclass;
BEGIN
    IF cardinality(@schema@.key_of(a_table)) = 0 THEN
        PERFORM @schema@.reject(a_table::text, 'has no primary key, by which its rows could be locked: add one');
    ELSIF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = a_table AND attname = version_column AND attnotnull
                      AND atttypid IN ('integer'::regtype, 'bigint'::regtype))
    THEN
        PERFORM @schema@.reject(a_table::text,
            format('has no integer or bigint NOT NULL column %I: add one, or pass its name', version_column));
    ELSIF EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = a_table AND tgname = 'outbox_guard' AND tgfoid <> '@schema@.guard'::regproc)
    THEN
        PERFORM @schema@.reject(a_table::text, 'is protected by another service''s schema: a table belongs to one service');
    END IF;
    EXECUTE format('CREATE OR REPLACE TRIGGER outbox_guard BEFORE INSERT OR UPDATE OR DELETE ON %s
        FOR EACH ROW EXECUTE FUNCTION @schema@.guard(%L)', a_table, version_column);
    -- A partition inherits row triggers, but not this one.
    FOR part IN SELECT a_table UNION SELECT relid FROM pg_partition_tree(a_table) LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER outbox_guard_truncate AFTER TRUNCATE ON %s
            EXECUTE FUNCTION @schema@.guard_truncate()', part);
    END LOOP;
END $$;
