-- Signals: what the outside world tells a saga that waits, or will.
--
-- A wait is a `wait_for` or a `first_of`. It takes one signal, which is stored in the wait's row of
-- `saga_call` under the saga's lock. So the winner is decided when it is sent, and a loser can be told.
--
-- If a plan can wait for one name only once, an early signal goes straight to that wait's row. Otherwise
-- each signal needs an id, and early ones queue in `saga_signal` for the next wait that takes their name.
-- That table also remembers the ids, so that a repeat is not taken for the next signal.

-- Whether two payloads say the same. JSON may differ in its spaces and in the order of its keys.
CREATE OR REPLACE FUNCTION @schema@.is_same_payload(one bytea, other bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF one = other THEN
        RETURN true;
    END IF;
    BEGIN
        RETURN convert_from(one, 'UTF8')::jsonb = convert_from(other, 'UTF8')::jsonb;
    EXCEPTION WHEN data_exception THEN
        RETURN false;
    END;
END $$;

-- The path of one run of a step, from its name in the plan and a number for each loop around it.
CREATE OR REPLACE FUNCTION @schema@.path_of(planned_name text, numbers integer[]) RETURNS text LANGUAGE sql IMMUTABLE
RETURN format(replace(planned_name, '[]', '[%s]'), VARIADIC numbers);

-- The waits of a plan that take this signal, and where the saga stands to each, for these `for_each` items.
-- It reads what outbox-core/src/saga/plan.rs and progress.rs write.
--
--   wait, taker  the paths of the wait, and of the step that gets the signal. They differ in a `first_of`
--   standing     `ahead`, `open`, `passed` or `no such item`
--   depth        how many `for_each` blocks it is in
--   may_recur    a `repeat` around it has not ended, so it may come again
CREATE OR REPLACE FUNCTION @schema@.waits_for_signal(steps jsonb, progress jsonb, name text, items integer[])
RETURNS TABLE (
    place integer, wait text, taker text, standing text, depth integer, is_in_repeat boolean, may_recur boolean
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    waiter integer;
    block integer;
    loops integer[];
    numbers integer[];
    number integer;
    phases jsonb;
    first integer;
    state jsonb;
BEGIN
    FOR place IN
        SELECT ordinality - 1 FROM jsonb_array_elements(steps) WITH ORDINALITY WHERE value #>> '{action,signal}' = name
    LOOP
        block := steps -> place ->> 'parent';
        waiter := CASE WHEN steps -> block ->> 'action' = 'first_of' THEN block ELSE place END;
        loops := '{}';
        WHILE block IS NOT NULL LOOP
            loops := CASE WHEN steps -> block ->> 'action' IN ('for_each', 'repeat') THEN block || loops ELSE loops END;
            block := steps -> block ->> 'parent';
        END LOOP;

        SELECT progress -> 'steps', 0, '{}', NULL, 0, false, false
        INTO phases, first, numbers, standing, depth, is_in_repeat, may_recur;
        FOREACH block IN ARRAY loops LOOP
            state := phases -> (block - first) -> 'loop';
            IF steps -> block ->> 'action' = 'for_each' THEN
                depth := depth + 1;
                number := items[depth];
            ELSE
                is_in_repeat := true;
                number := (state ->> 'begun')::integer - 1;
            END IF;
            standing := coalesce(standing, CASE
                WHEN state IS NULL
                    THEN CASE WHEN phases -> (block - first) ?| '{ahead,open}' THEN 'ahead' ELSE 'passed' END
                WHEN number >= (state ->> 'count')::integer THEN 'no such item'
                WHEN number >= (state ->> 'begun')::integer THEN 'ahead'
                WHEN NOT state -> 'live' ? number::text THEN 'passed' END);
            may_recur := may_recur OR steps -> block ->> 'action' = 'repeat' AND coalesce(standing, 'ahead') = 'ahead';
            SELECT state -> 'live' -> number::text, block + 1, numbers || number INTO phases, first, numbers;
        END LOOP;

        standing := coalesce(standing, CASE
            WHEN phases -> (waiter - first) = '"ahead"' THEN 'ahead'
            WHEN phases -> (waiter - first) ? 'open' THEN 'open' ELSE 'passed' END);
        wait := @schema@.path_of(steps -> waiter ->> 'name', numbers);
        taker := @schema@.path_of(steps -> place ->> 'name', numbers);
        RETURN NEXT;
    END LOOP;
END $$;

-- Makes a signal the one that a wait takes. With a `taker`, the wait is open, and a worker is told.
CREATE OR REPLACE FUNCTION @schema@.give_signal(the_saga uuid, wait text, taker text, name text, payload bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @schema@.saga_call (saga_id, step, name, payload) VALUES (the_saga, wait, name, payload)
    ON CONFLICT (saga_id, step) DO UPDATE SET name = excluded.name, payload = excluded.payload;
    IF taker IS NOT NULL THEN
        PERFORM @schema@.post_reply(('saga', the_saga, taker, 'do', 0)::@schema@.call_id, 'ok', payload);
    END IF;
END $$;

-- For a wait that has just begun: gives it the oldest early signal. `takers` has a path for each name.
CREATE OR REPLACE FUNCTION @schema@.take_early_signal(wait @schema@.saga_call, takers jsonb, its_items integer[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    queued @schema@.saga_signal;
BEGIN
    IF wait.payload IS NOT NULL THEN
        -- Its sender was told that it wins. Release 0.1.0 stored no name, and had no `first_of`.
        PERFORM @schema@.post_reply(
            ('saga', wait.saga_id, coalesce(takers ->> wait.name, wait.step), 'do', 0)::@schema@.call_id,
            'ok', wait.payload);
        RETURN;
    END IF;
    UPDATE @schema@.saga_signal SET is_taken = true WHERE ctid = (
        SELECT ctid FROM @schema@.saga_signal
        WHERE saga_id = wait.saga_id AND items = its_items AND NOT is_taken AND (takers ? name) IS TRUE
        ORDER BY at LIMIT 1)
    RETURNING * INTO queued;
    IF FOUND THEN
        PERFORM @schema@.give_signal(wait.saga_id, wait.step, takers ->> queued.name, queued.name, queued.payload);
    END IF;
END $$;

-- Whether a queued signal is sure to win this wait: the earlier waits for its name cannot take all that are queued.
CREATE OR REPLACE FUNCTION @schema@.has_queued_winner(s @schema@.saga, steps jsonb, the_wait text, its_items integer[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT name, count(*) FROM @schema@.saga_signal
            WHERE saga_id = s.id AND items = its_items AND NOT is_taken GROUP BY name) queued,
        LATERAL (
            SELECT wait, count(*) FILTER (WHERE standing = 'ahead') OVER earlier AS rank,
                bool_or(may_recur) OVER earlier AS is_unbounded
            FROM @schema@.waits_for_signal(steps, s.progress, queued.name, its_items)
            WHERE depth = cardinality(its_items) WINDOW earlier AS (ORDER BY place)) w
        WHERE w.wait = the_wait AND w.rank <= queued.count AND NOT w.is_unbounded);
END $$;

-- A signal for the one wait that a plan has for its name. Returns what `signal` does.
CREATE OR REPLACE FUNCTION @schema@.signal_once(
    s @schema@.saga, steps jsonb, name text, payload bytea, items integer[], has_new_id boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    w record;
    first @schema@.saga_call;
BEGIN
    SELECT * INTO w FROM @schema@.waits_for_signal(steps, s.progress, name, items) WHERE depth = cardinality(items);
    SELECT * INTO first FROM @schema@.saga_call c WHERE c.saga_id = s.id AND c.step = w.wait;
    IF first.payload IS NOT NULL AND coalesce(first.name, name) = name
        AND @schema@.is_same_payload(first.payload, payload) AND NOT has_new_id
    THEN
        RETURN 'ok';
    ELSIF s.progress ? 'undoing' THEN
        RETURN 'turned back';
    ELSIF first.payload IS NOT NULL OR w.standing = 'ahead' AND @schema@.has_queued_winner(s, steps, w.wait, items) THEN
        RETURN 'already signalled';
    ELSIF w.standing IN ('ahead', 'open') THEN
        PERFORM @schema@.give_signal(s.id, w.wait, CASE w.standing WHEN 'open' THEN w.taker END, name, payload);
        RETURN 'ok';
    ELSIF steps -> w.place ? 'parent' THEN
        RETURN 'too late';
    ELSIF s.progress -> 'vouched' @> jsonb_build_array(jsonb_build_object('step', w.place, 'ok', true)) THEN
        RETURN 'already signalled';
    END IF;
    -- Its `only_if` skipped it. Or release 0.1.0 took a signal and kept no copy, so this may well be a repeat.
    RETURN 'ok';
END $$;

-- A new signal for a name that a plan may wait for more than once. Returns what `signal` does, or `queued`.
CREATE OR REPLACE FUNCTION @schema@.signal_next(s @schema@.saga, steps jsonb, name text, payload bytea, items integer[])
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    most_queued CONSTANT integer := 1000;
    w record;
    is_free boolean;
    room integer := 0;
    queued integer;
BEGIN
    IF s.progress ? 'undoing' THEN
        RETURN 'turned back';
    END IF;
    FOR w IN
        SELECT * FROM @schema@.waits_for_signal(steps, s.progress, name, items) WHERE depth = cardinality(items)
    LOOP
        is_free := NOT EXISTS (
            SELECT FROM @schema@.saga_call c WHERE c.saga_id = s.id AND c.step = w.wait AND c.payload IS NOT NULL);
        IF w.standing = 'open' AND is_free THEN
            PERFORM @schema@.give_signal(s.id, w.wait, w.taker, name, payload);
            RETURN 'ok';
        END IF;
        room := room + CASE WHEN w.may_recur THEN most_queued + 1 ELSE (w.standing = 'ahead' AND is_free)::integer END;
    END LOOP;
    SELECT count(*) INTO queued FROM @schema@.saga_signal q
    WHERE q.saga_id = s.id AND q.items = signal_next.items AND NOT is_taken AND (q.name = signal_next.name) IS TRUE;
    IF queued >= room THEN
        RETURN 'too late';
    ELSIF queued >= most_queued THEN
        PERFORM @schema@.reject('the signal', format('would wait behind %s others: send it later', most_queued));
    END IF;
    RETURN 'queued';
END $$;

-- Gives a saga a signal that one of its steps waits for, or will. `items` has the number of the item, from 0,
-- for each `for_each` around the wait.
-- Returns `ok`, `no such saga`, `no such step`, `turned back`, `already signalled` or `too late`.
CREATE OR REPLACE FUNCTION @schema@.signal(
    saga text, key text, name text, payload bytea, id text DEFAULT NULL, items integer[] DEFAULT '{}'
) RETURNS text LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    s @schema@.saga;
    steps jsonb;
    waits record;
    earlier @schema@.saga_signal;
    answer text;
BEGIN
    items := ARRAY(SELECT unnest(items));
    IF id = '' OR octet_length(id) > 255 THEN
        PERFORM @schema@.reject('the signal''s id', 'must have 1 to 255 bytes');
    ELSIF (0 <= ALL (items)) IS NOT TRUE THEN
        PERFORM @schema@.reject('the signal''s item', 'must be a number from 0');
    END IF;
    SELECT * INTO s FROM @schema@.saga found WHERE found.name = signal.saga AND found.key = signal.key FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 'no such saga';
    END IF;
    steps := (SELECT definition -> 'steps' FROM @schema@.plan p WHERE p.name = s.name AND p.version = s.version);
    SELECT min(depth) AS depth, count(*) FILTER (WHERE fits) AS count,
        bool_or(is_in_repeat) FILTER (WHERE fits) AS is_in_repeat,
        bool_and(standing = 'no such item' AND NOT may_recur) FILTER (WHERE fits) AS lacks_item
    INTO waits
    FROM @schema@.waits_for_signal(steps, s.progress, name, items),
        LATERAL (SELECT depth = cardinality(items)) f (fits);
    IF waits.depth IS NULL THEN
        RETURN 'no such step';
    ELSIF waits.count = 0 THEN
        PERFORM @schema@.reject('the signal', format(
            'names %s item(s), but its wait is inside %s `for_each`: give the number of the item for each',
            cardinality(items), waits.depth));
    ELSIF waits.lacks_item THEN
        PERFORM @schema@.reject('the signal', 'is for an item that the saga does not have: items count from 0');
    ELSIF id IS NULL AND (waits.count > 1 OR waits.is_in_repeat) THEN
        PERFORM @schema@.reject('the signal',
            'needs an id, since the saga waits for it more than once, and must tell a repeat from the next one');
    END IF;
    PERFORM @schema@.check_payload(payload);

    SELECT * INTO earlier FROM @schema@.saga_signal q
    WHERE q.saga_id = s.id AND q.items = signal.items AND q.name = signal.name AND q.id = signal.id;
    IF FOUND THEN
        RETURN CASE
            WHEN NOT @schema@.is_same_payload(earlier.payload, payload) THEN 'already signalled'
            WHEN NOT earlier.is_taken AND s.state = 'completed' THEN 'too late'
            ELSE 'ok' END;
    ELSIF waits.count > 1 OR waits.is_in_repeat THEN
        answer := @schema@.signal_next(s, steps, name, payload, items);
    ELSE
        answer := @schema@.signal_once(s, steps, name, payload, items, has_new_id => id IS NOT NULL AND EXISTS (
            SELECT FROM @schema@.saga_signal q WHERE q.saga_id = s.id AND q.items = signal.items AND q.name = signal.name));
    END IF;
    IF id IS NOT NULL AND answer IN ('ok', 'queued') THEN
        INSERT INTO @schema@.saga_signal (saga_id, items, name, id, payload, at, is_taken)
        VALUES (s.id, items, name, id, payload, clock_timestamp(), answer = 'ok');
        RETURN 'ok';
    END IF;
    RETURN answer;
END $$;
