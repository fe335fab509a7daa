-- Small helpers that the other files share.

-- Refuses a caller's argument. The error names the field and never quotes its value.
CREATE OR REPLACE FUNCTION @schema@.reject(field text, problem text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'outbox: % %', field, problem USING ERRCODE = 'invalid_parameter_value', COLUMN = field;
END $$;

CREATE OR REPLACE FUNCTION @schema@.check_name(field text, value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF value IS NULL THEN
        PERFORM @schema@.reject(field, 'is NULL: give it a value');
    ELSIF octet_length(value) > 255 THEN
        PERFORM @schema@.reject(field, format('has %s bytes: shorten it to 255 or fewer', octet_length(value)));
    END IF;
END $$;

-- The library sends this in one query with its BEGIN. If the transaction is older than that query, the
-- caller began it without the driver's knowledge.
CREATE OR REPLACE FUNCTION @schema@.require_new_transaction() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF now() <> statement_timestamp() THEN
        PERFORM @schema@.reject('this transaction',
            'was begun with plain SQL, so the driver cannot nest in it: begin it with the driver''s own call');
    END IF;
END $$;

-- Fails unless the schema still serves a program that was built for this version of it.
CREATE OR REPLACE FUNCTION @schema@.check_served(built_for integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM @schema@.migration WHERE coalesce(serves, version) > built_for) THEN
        RAISE 'outbox: a newer release has migrated the schema: upgrade this program' USING ERRCODE = 'OB004';
    END IF;
END $$;

-- The wait after the nth failure: it doubles up to 5 minutes, and jitter takes up to a quarter off.
CREATE OR REPLACE FUNCTION @schema@.backoff(failures integer, base interval DEFAULT NULL) RETURNS interval
LANGUAGE sql AS $$
    SELECT make_interval(secs => (1 - random() / 4) * least(first * 2 ^ least(failures - 1, 40), greatest(first, 300)))
    FROM (SELECT extract(epoch FROM coalesce(base, retry_base))::float8 FROM @schema@.service) s (first)
$$;

CREATE OR REPLACE FUNCTION @schema@.rfc3339(moment timestamptz) RETURNS text LANGUAGE sql STABLE
RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"');

-- A time in RFC 3339, or NULL for any other text.
CREATE OR REPLACE FUNCTION @schema@.parse_time(header text) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN header ~* '^[0-9]{4}(-[0-9]{2}){2}[T ][0-9:]{8}([.][0-9]{1,9})?(Z|[+-][0-9]{2}:?[0-9]{2})$'
        THEN header::timestamptz END;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

-- Whether a header has a time before `moment`. Times in our own format sort as text, which spares a subtransaction.
CREATE OR REPLACE FUNCTION @schema@.is_before(header text, moment timestamptz) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN header LIKE '____-__-__T__:__:__.______Z' THEN header COLLATE "C" < @schema@.rfc3339(moment)
    WHEN header IS NOT NULL THEN @schema@.parse_time(header) < moment END IS TRUE;

-- A header's whole number of milliseconds, or NULL if it has anything else.
CREATE OR REPLACE FUNCTION @schema@.milliseconds(header text) RETURNS interval LANGUAGE sql IMMUTABLE
RETURN substring(header FROM '^[0-9]{1,13}$')::bigint * interval '1 millisecond';

-- Records that messages were dropped on purpose, for the metric outbox_dropped_total.
CREATE OR REPLACE FUNCTION @schema@.count_dropped(reason text, count bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF count > 0 THEN
        INSERT INTO @schema@.dropped (reason, count) VALUES (reason, count);
    END IF;
END $$;

-- Makes this transaction's commit wait for the disk, even where the database's default is not to.
CREATE OR REPLACE FUNCTION @schema@.commit_durably() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

-- The test kit runs every handler in one long transaction, and has the schema to itself meanwhile.
CREATE OR REPLACE FUNCTION @schema@.is_under_kit() RETURNS boolean LANGUAGE sql STABLE
RETURN (current_setting('outbox.kit', true) = 'on') IS TRUE;
