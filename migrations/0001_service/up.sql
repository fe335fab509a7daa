-- The service that owns this database, and what all other parts share.

CREATE TABLE @schema@.service (
    singleton    boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    name         text NOT NULL,
    -- The active relay copies its settings here, so that workers in any language follow them.
    queue        text NOT NULL,
    max_attempts integer NOT NULL DEFAULT 10,
    retry_base   interval NOT NULL DEFAULT '1 second',
    max_payload  integer NOT NULL DEFAULT 16777216,
    alert_age    interval NOT NULL DEFAULT '5 minutes',
    webhook_is_failing boolean NOT NULL DEFAULT false,
    -- A step first sent before this may have lost its barrier record to retention.
    barrier_horizon timestamptz NOT NULL DEFAULT '-infinity'
);

-- Who the active relay is. `fence` is a key, so a takeover waits for statements that have checked
-- it, and a renewal does not.
CREATE TABLE @schema@.lease (
    fence        bigint PRIMARY KEY,
    expires_at   timestamptz NOT NULL,
    -- Since when the lease has been renewed with no pause: the database was in reach meanwhile.
    steady_since timestamptz NOT NULL,
    -- Since when the active relay has failed to reach the broker, and why.
    broker_lost_at timestamptz,
    broker_error   text
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);
INSERT INTO @schema@.lease VALUES (0, '-infinity', '-infinity');

CREATE FUNCTION @schema@.check_fence(held bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema@.lease WHERE fence = held FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'another relay has taken over' USING ERRCODE = 'OB001';
    END IF;
END $$;

-- For a read, which need not keep a takeover waiting. It spares a relay that wakes from a pause from sending duplicates.
CREATE FUNCTION @schema@.snapshot_for(held bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.lease WHERE fence = held) THEN
        PERFORM @schema@.check_fence(held);
    END IF;
    RETURN pg_current_snapshot();
END $$;

-- What a person must hear of. A row stays until the webhook has taken it.
CREATE TABLE @schema@.alert (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    reason  text NOT NULL,
    name    text NOT NULL,
    saga_id uuid,
    logged  boolean NOT NULL DEFAULT false
);
CREATE INDEX alert_unlogged ON @schema@.alert (id) WHERE NOT logged;

-- The lasting troubles that have raised an alert, so that their end is announced too.
CREATE TABLE @schema@.trouble (
    reason text,
    name   text,
    PRIMARY KEY (reason, name)
);

-- The wait after the nth failure: it doubles up to 5 minutes, and jitter takes up to a quarter off.
CREATE FUNCTION @schema@.backoff(failures integer, base interval DEFAULT NULL) RETURNS interval
LANGUAGE sql AS $$
    SELECT make_interval(secs => (1 - random() / 4)
        * least(first * 2 ^ least(failures - 1, 40), greatest(first, 300)))
    FROM (SELECT extract(epoch FROM coalesce(base, retry_base))::float8 FROM @schema@.service) s (first)
$$;

CREATE FUNCTION @schema@.rfc3339(moment timestamptz) RETURNS text LANGUAGE sql STABLE
RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"');

-- Refuses a caller's argument. The error names the field and never quotes its value.
CREATE FUNCTION @schema@.reject(field text, problem text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'outbox: % %', field, problem USING ERRCODE = 'invalid_parameter_value', COLUMN = field;
END $$;

CREATE FUNCTION @schema@.check_name(field text, value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF value IS NULL THEN
        PERFORM @schema@.reject(field, 'is NULL: give it a value');
    ELSIF octet_length(value) > 255 THEN
        PERFORM @schema@.reject(field,
            format('has %s bytes: shorten it to 255 or fewer', octet_length(value)));
    END IF;
END $$;
