-- Pauses and limits for one name, across all processes. `claim` enforces them.
--
-- A name that has any of them has a row in `control`. A claim locks that row, so claims of one limited name take
-- turns. One that finds the row locked goes on to its other names.
--
-- A rate spaces starts evenly. Workers poll, and so come a little late. They may catch up on the last 50 ms. The
-- spacing is wider by as much, so that no period ever has more starts than the rate allows.

CREATE OR REPLACE FUNCTION @schema@.catch_up_time() RETURNS interval LANGUAGE sql IMMUTABLE
RETURN interval '50 milliseconds';

-- The time between two starts, or NULL with no rate.
CREATE OR REPLACE FUNCTION @schema@.start_spacing(c @schema@.control) RETURNS interval LANGUAGE sql IMMUTABLE
RETURN (make_interval(secs => extract(epoch FROM coalesce((c).set_period, (c).code_period))) + @schema@.catch_up_time())
    / coalesce((c).set_rate, (c).code_rate);

-- Up to when the rate counts as used, for a claim at this `moment`. A time in the future comes from a wrong clock.
CREATE OR REPLACE FUNCTION @schema@.rate_used_until(c @schema@.control, moment timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE
RETURN greatest(moment - @schema@.catch_up_time() - @schema@.start_spacing(c),
    CASE WHEN (c).used_until < moment + interval '1 second' THEN (c).used_until END);

-- How many more messages of this name may start now. NULL if it is neither paused nor limited.
CREATE OR REPLACE FUNCTION @schema@.room_for(the_name text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    c @schema@.control;
    moment timestamptz := clock_timestamp();
    room bigint;
    names text[];
BEGIN
    SELECT * INTO c FROM @schema@.control WHERE name = the_name;
    IF NOT FOUND OR c.paused_at IS NOT NULL THEN
        RETURN CASE WHEN FOUND THEN 0 END;
    END IF;
    room := floor(
        extract(epoch FROM moment - @schema@.rate_used_until(c, moment)) / extract(epoch FROM @schema@.start_spacing(c)));
    IF coalesce(c.set_concurrency, c.code_concurrency) IS NOT NULL AND (room > 0) IS NOT FALSE THEN
        names := @schema@.names_under(the_name);
        -- A claim that has just run out may yet be renewed. A heartbeat has freed any older one.
        SELECT least(room, coalesce(c.set_concurrency, c.code_concurrency) - count(*)) INTO room FROM @schema@.inbox
        WHERE claim IS NOT NULL AND run_at > moment - interval '10 seconds' AND (name = ANY (names)) IS TRUE;
    END IF;
    RETURN greatest(room, 0);
END $$;

-- The earliest time at which a name's rate lets a message start, or NULL if it has no rate.
CREATE OR REPLACE FUNCTION @schema@.next_start(the_name text) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT used_until + @schema@.start_spacing(c) FROM @schema@.control c WHERE name = the_name
$$;

-- Like room_for, and keeps other claims of this name out until the commit.
CREATE OR REPLACE FUNCTION @schema@.lock_room(the_name text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    -- A lock is a write, so a name with no room takes none.
    IF @schema@.room_for(the_name) = 0 THEN
        RETURN 0;
    END IF;
    PERFORM FROM @schema@.control WHERE name = the_name FOR UPDATE SKIP LOCKED;
    RETURN CASE WHEN FOUND THEN @schema@.room_for(the_name) ELSE 0 END;
END $$;

-- Those of these names whose claims need `lock_rooms`: they are paused, limited, or being handed over to a listener.
CREATE OR REPLACE FUNCTION @schema@.special_names(names text[]) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT name FROM @schema@.control WHERE name = ANY (names)
    UNION ALL SELECT n FROM @schema@.subscription, unnest(ARRAY[listener, pattern]) n
    WHERE listener <> '' AND wanted AND replaces_handler AND n = ANY (names)
$$;

-- For a claim of these names: each name in the inbox that it may take rows of, which of its own names that
-- counts as, and how many rows it may take. A NULL room has no limit.
--
-- Room is kept for suspects, since a backlog would otherwise use it up. A worker that is never `alone` would then
-- stop the name. So after a few seconds, any worker may take such a suspect.
CREATE OR REPLACE FUNCTION @schema@.lock_rooms(
    names text[], alone boolean,
    OUT inbox_names text[], OUT claim_names text[], OUT rooms bigint[], OUT suspect_names text[]
) LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    special_names text[] := ARRAY(SELECT DISTINCT * FROM @schema@.special_names(names));
    claim_name text;
    inbox_name text;
    controlled text[];
    room bigint;
    suspects bigint;
    suspect_since timestamptz;
    already_given text[] := '{}';
BEGIN
    inbox_names := ARRAY(SELECT n FROM unnest(names) n WHERE n <> ALL (special_names));
    claim_names := inbox_names;
    suspect_names := CASE WHEN alone THEN inbox_names ELSE '{}' END;
    rooms := array_fill(NULL::bigint, ARRAY[cardinality(inbox_names)]);
    FOREACH claim_name IN ARRAY special_names LOOP
        FOREACH inbox_name IN ARRAY @schema@.names_under(claim_name) LOOP
            CONTINUE WHEN inbox_name <> claim_name AND inbox_name = ANY (names);
            -- After a rollback, the listener has no worker, and the limits in its code no longer count.
            controlled := ARRAY(
                SELECT name FROM @schema@.control WHERE name = ANY (@schema@.names_over(inbox_name))
                AND (name IN (inbox_name, claim_name) OR @schema@.has_worker(name)));
            SELECT NULL, 0, NULL INTO room, suspects, suspect_since;
            IF controlled <> '{}' THEN
                SELECT count(*), min(run_at) INTO suspects, suspect_since FROM @schema@.inbox
                WHERE suspect AND claim IS NULL AND run_at <= moment AND (name = inbox_name) IS TRUE;
                CONTINUE WHEN controlled && already_given OR suspects = 0 AND (
                    SELECT true FROM @schema@.inbox
                    WHERE name = inbox_name AND run_at <= moment AND claim IS NULL AND NOT suspect
                    ORDER BY run_at LIMIT 1) IS NULL;
                room := (SELECT min(@schema@.lock_room(n)) FROM unnest(controlled) n);
                CONTINUE WHEN room = 0;
                -- All of a listener's room goes to the first of its names that can use it.
                already_given := already_given || controlled;
            END IF;
            IF alone OR suspect_since < moment - interval '3 seconds' THEN
                suspect_names := suspect_names || inbox_name;
            END IF;
            inbox_names := inbox_names || inbox_name;
            claim_names := claim_names || claim_name;
            rooms := array_append(rooms, room - least(suspects, room));
        END LOOP;
    END LOOP;
END $$;

-- Records one start for each of these names. The claim has locked the rows of those whose limits it obeyed.
CREATE OR REPLACE FUNCTION @schema@.use_rates(started text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    UPDATE @schema@.control c
    SET used_until = @schema@.rate_used_until(c, moment)
        + @schema@.start_spacing(c) * cardinality(array_positions(started, name COLLATE "default"))
    WHERE name = ANY (ARRAY(SELECT name FROM @schema@.control WHERE name = ANY (started) FOR UPDATE SKIP LOCKED))
      AND @schema@.start_spacing(c) IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION @schema@.is_controlled(the_name text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.control WHERE name = the_name);
END $$;

CREATE OR REPLACE FUNCTION @schema@.is_paused(the_name text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM @schema@.control WHERE name = the_name AND paused_at IS NOT NULL);

CREATE OR REPLACE FUNCTION @schema@.check_limit(rate integer, per interval, concurrency integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF rate NOT BETWEEN 1 AND 1000000 THEN
        PERFORM @schema@.reject('rate', 'must be from 1 to 1,000,000: to stop a name, pause it');
    ELSIF rate IS NOT NULL AND (per BETWEEN '1 second' AND '366 days') IS NOT TRUE THEN
        PERFORM @schema@.reject('per', 'must be from a second to a year');
    ELSIF concurrency < 1 THEN
        PERFORM @schema@.reject('concurrency', 'must be above zero: to stop a name, pause it');
    END IF;
END $$;

-- A name that has nothing set must have no row, since a row sends its claims the slow way.
CREATE OR REPLACE FUNCTION @schema@.drop_empty_controls(names text[]) RETURNS void LANGUAGE sql AS $$
    DELETE FROM @schema@.control
    WHERE name = ANY (names) AND num_nonnulls(paused_at, code_rate, code_concurrency, set_rate, set_concurrency) = 0
$$;

-- A worker that starts records what its code says for each of its names. It waits only for a row that it must change.
CREATE OR REPLACE FUNCTION @schema@.record_code_limits(
    names text[], rates integer[], seconds float8[], concurrencies integer[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    wanted record;
BEGIN
    FOR wanted IN
        SELECT w.name, rate, per, concurrency
        FROM unnest(names, rates, seconds, concurrencies) w (name, rate, period, concurrency)
        CROSS JOIN make_interval(secs => period) per
        LEFT JOIN @schema@.control c ON c.name = w.name
        WHERE (code_rate, code_period, code_concurrency) IS DISTINCT FROM (rate, per, concurrency) ORDER BY w.name
    LOOP
        PERFORM @schema@.check_limit(wanted.rate, wanted.per, wanted.concurrency);
        INSERT INTO @schema@.control (name, code_rate, code_period, code_concurrency)
        VALUES (wanted.name, wanted.rate, wanted.per, wanted.concurrency)
        ON CONFLICT (name) DO UPDATE
        SET code_rate = excluded.code_rate, code_period = excluded.code_period,
            code_concurrency = excluded.code_concurrency;
        PERFORM @schema@.drop_empty_controls(ARRAY[wanted.name]);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION @schema@.audit_control(action text, target text, who text, why text)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO @schema@.audit (command, who, action, targets, why)
    VALUES ((random() * 9e18)::bigint, left(coalesce(who, session_user), 200), action, ARRAY[target],
        left(nullif(why, ''), 2000))
$$;

-- Returns false if it was paused already.
CREATE OR REPLACE FUNCTION @schema@.pause(name text, why text DEFAULT NULL, who text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    each_name text;
    has_changed boolean := false;
BEGIN
    PERFORM @schema@.check_name('name', name);
    FOR each_name IN SELECT @schema@.lock_controls(name) LOOP
        INSERT INTO @schema@.control AS c (name, paused_at) VALUES (each_name, clock_timestamp())
        ON CONFLICT ON CONSTRAINT control_pkey DO UPDATE SET paused_at = excluded.paused_at WHERE c.paused_at IS NULL;
        CONTINUE WHEN NOT FOUND;
        has_changed := true;
        PERFORM @schema@.audit_control('pause', each_name, who, why);
    END LOOP;
    RETURN has_changed;
END $$;

-- Returns false if it was not paused.
CREATE OR REPLACE FUNCTION @schema@.resume(name text, why text DEFAULT NULL, who text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    each_name text;
    has_changed boolean := false;
BEGIN
    FOR each_name IN SELECT @schema@.lock_controls(name) LOOP
        UPDATE @schema@.control c SET paused_at = NULL WHERE c.name = each_name AND paused_at IS NOT NULL;
        CONTINUE WHEN NOT FOUND;
        has_changed := true;
        PERFORM @schema@.audit_control('resume', each_name, who, why), @schema@.drop_empty_controls(ARRAY[each_name]);
    END LOOP;
    RETURN has_changed;
END $$;

-- Sets both limits, in place of the code's. For one that is NULL, the code's counts again.
CREATE OR REPLACE FUNCTION @schema@.set_limit(
    name text, rate integer DEFAULT NULL, per interval DEFAULT '1 second', concurrency integer DEFAULT NULL,
    why text DEFAULT NULL, who text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    each_name text;
    limits text := coalesce(
        nullif(concat_ws(', ', rate || ' in ' || extract(epoch FROM per)::float8 || ' s', concurrency || ' at once'), ''),
        'as in the code');
BEGIN
    PERFORM @schema@.check_name('name', name), @schema@.check_limit(rate, per, concurrency);
    FOR each_name IN SELECT @schema@.lock_controls(name) LOOP
        INSERT INTO @schema@.control AS c (name, set_rate, set_period, set_concurrency)
        VALUES (each_name, rate, CASE WHEN rate IS NOT NULL THEN per END, concurrency)
        ON CONFLICT ON CONSTRAINT control_pkey DO UPDATE
        SET set_rate = excluded.set_rate, set_period = excluded.set_period, set_concurrency = excluded.set_concurrency
        WHERE (c.set_rate, c.set_period, c.set_concurrency)
            IS DISTINCT FROM (excluded.set_rate, excluded.set_period, excluded.set_concurrency);
        CONTINUE WHEN NOT FOUND;
        PERFORM @schema@.drop_empty_controls(ARRAY[each_name]),
            @schema@.audit_control('limit', each_name || ': ' || limits, who, why);
    END LOOP;
END $$;
