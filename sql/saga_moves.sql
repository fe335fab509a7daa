-- Writing sagas' moves. `moves` is what outbox-core/src/saga/moves.rs describes.
--
-- Programs of release 0.1.0 may still start sagas, so a field that they do not write is optional.

-- Sends releases where their steps went. The code's own service stands in only once that record is gone.
CREATE OR REPLACE FUNCTION @schema@.save_releases(releases jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    r record;
BEGIN
    FOR r IN
        SELECT DISTINCT m.saga, m.root,
            coalesce(sent.service, m.service, (SELECT name FROM @schema@.service)) AS service
        FROM jsonb_to_recordset(releases) m (saga uuid, step text, service text, root uuid)
        LEFT JOIN LATERAL (
            SELECT c.service FROM @schema@.saga_call c
            WHERE c.saga_id = m.saga AND @schema@.planned_name(c.step) = m.step OFFSET 0) sent ON true
    LOOP
        IF r.root IS NULL THEN
            PERFORM @schema@.send_release(r.saga, r.service);
        ELSE
            INSERT INTO @schema@.held_release (root_id, saga_id, service, check_until)
            VALUES (r.root, r.saga, r.service, now() + interval '5 minutes')
            ON CONFLICT (root_id, saga_id, service) DO UPDATE SET check_until = excluded.check_until;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION @schema@.save_endings(ended jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM @schema@.saga_call c USING jsonb_to_recordset(ended) m (saga uuid, kept_steps text[])
    WHERE c.saga_id = ANY (ARRAY[m.saga])
      AND (@schema@.planned_name(c.step) <> ALL (m.kept_steps)) IS TRUE;
    -- A child's root may have ended before it.
    PERFORM @schema@.release(coalesce(m.root, m.saga)) FROM jsonb_to_recordset(ended) m (saga uuid, root uuid)
    WHERE CASE WHEN m.root IS NULL THEN (SELECT true FROM @schema@.lock WHERE saga_id = m.saga LIMIT 1)
        ELSE (SELECT true FROM @schema@.released WHERE saga_id = m.root) END;
END $$;

-- Writes the moves of any number of locked sagas.
CREATE OR REPLACE FUNCTION @schema@.save_moves(moves jsonb, payloads bytea[])
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    next_step jsonb;
    posted record;
BEGIN
    IF moves ? 'sagas' THEN
        UPDATE @schema@.saga s
        SET state = m.state, step = m.step, progress = m.progress, data = coalesce(m.data, s.data),
            data_changed_at = CASE WHEN m.data IS NULL THEN data_changed_at ELSE clock_timestamp() END,
            updated_at = clock_timestamp(),
            ended_at = coalesce(ended_at, CASE WHEN m.state IN ('completed', 'compensated') THEN now() END)
        FROM jsonb_to_recordset(moves -> 'sagas') m (id uuid, state text, step text, progress jsonb, data text)
        WHERE s.id = ANY (ARRAY[m.id]);
    END IF;
    IF moves ? 'items' THEN
        INSERT INTO @schema@.saga_item AS i (saga_id, step, number, value, phases)
        SELECT * FROM jsonb_to_recordset(moves -> 'items')
            m (saga uuid, step text, number integer, value text, phases jsonb)
        ON CONFLICT (saga_id, step, number) DO UPDATE
        SET value = coalesce(excluded.value, i.value), phases = coalesce(excluded.phases, i.phases);
    END IF;
    IF moves ? 'lines' THEN
        INSERT INTO @schema@.saga_history (saga_id, step, event, detail, more)
        SELECT * FROM jsonb_to_recordset(moves -> 'lines')
            m (saga uuid, step text, event text, detail text, more jsonb);
    END IF;
    IF moves ? 'sends' THEN
        PERFORM @schema@.send_calls(moves -> 'sends', payloads);
    END IF;
    IF moves ? 'local_steps' THEN
        FOR i IN 0 .. jsonb_array_length(moves -> 'local_steps') - 1 LOOP
            next_step := moves -> 'local_steps' -> i;
            posted := @schema@.post_local_step(next_step ->> 'call', next_step ->> 'name', next_step -> 'headers', NULL, '0');
        END LOOP;
    END IF;
    IF moves ?| '{waits,for_worker}' THEN
        PERFORM @schema@.wait_call(saga, step, call, make_interval(secs => seconds), signals, items)
        FROM jsonb_to_recordset(moves -> 'waits')
            m (saga uuid, step text, call text, seconds float8, signals jsonb, items integer[]);
        PERFORM @schema@.post_saga_event(saga::uuid, 'advance')
        FROM jsonb_array_elements_text(moves -> 'for_worker') saga;
    END IF;
    IF moves ? 'closed' THEN
        UPDATE @schema@.saga_call c SET deadline = NULL
        FROM jsonb_to_recordset(moves -> 'closed') m (saga uuid, step text)
        WHERE c.saga_id = ANY (ARRAY[m.saga]) AND c.step = ANY (ARRAY[m.step]);
    END IF;
    IF moves ? 'verdicts' THEN
        PERFORM @schema@.send_verdicts(moves -> 'verdicts');
    END IF;
    IF moves ? 'releases' THEN
        PERFORM @schema@.save_releases(moves -> 'releases');
    END IF;
    IF moves ? 'ended' THEN
        PERFORM @schema@.save_endings(moves -> 'ended');
    END IF;
END $$;

-- Runs the user's deferred constraints and triggers now. At the commit, they would run under the saga's row lock.
--
-- It has no planner settings, since the user's triggers would get them too.
CREATE OR REPLACE FUNCTION @schema@.run_deferred_checks() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- The test's later writes must keep their own modes.
    IF NOT @schema@.is_under_kit() THEN
        SET CONSTRAINTS ALL IMMEDIATE;
    END IF;
END $$;

-- Writes the move of a saga that was read without its lock. It never waits for that lock, and fails with OB005 if the
-- saga is busy, or has changed since `as_of`.
--
-- Such a move has a transaction to itself, where starting a statement costs more than running it. So the rows that
-- every move has come as plain arguments, and `moves` has only the rest. With no `new_state`, the saga's row stays.
--
-- `finished` is the inbox row that this move completes. `next_call` is a local step that goes to the same worker,
-- under that row's claim.
CREATE OR REPLACE FUNCTION @schema@.save_if_unchanged(
    the_saga uuid, INOUT as_of timestamptz, new_state text, new_step text, new_progress jsonb, new_data text,
    line_step text, line_event text, line_detail text, more_lines jsonb, closed_step text, moves jsonb, payloads bytea[],
    finished bigint, its_claim uuid, next_call text, next_name text, next_headers jsonb, hold interval,
    OUT next_id bigint, OUT sender text
) LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    result record;
BEGIN
    PERFORM FROM @schema@.saga WHERE id = the_saga AND (updated_at = as_of) IS TRUE FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RAISE 'outbox: another transaction is moving the saga' USING ERRCODE = 'OB005';
    ELSIF new_state IS NOT NULL THEN
        UPDATE @schema@.saga
        SET state = new_state, step = new_step, progress = new_progress, data = coalesce(new_data, data),
            data_changed_at = CASE WHEN new_data IS NULL THEN data_changed_at ELSE moment END, updated_at = moment,
            ended_at = coalesce(ended_at, CASE WHEN new_state IN ('completed', 'compensated') THEN now() END)
        WHERE id = the_saga;
        as_of := moment;
    END IF;
    IF line_event IS NOT NULL THEN
        INSERT INTO @schema@.saga_history (saga_id, step, event, detail, more)
        VALUES (the_saga, line_step, line_event, line_detail, more_lines);
    END IF;
    IF moves IS NOT NULL THEN
        PERFORM @schema@.save_moves(moves, payloads);
    END IF;
    UPDATE @schema@.saga_call SET deadline = NULL WHERE saga_id = the_saga AND step = closed_step;
    result := @schema@.remove_from_inbox(finished, its_claim);
    IF next_call IS NULL THEN
        RETURN;
    ELSIF @schema@.is_controlled(next_name) THEN
        -- Only `claim` enforces a pause or a limit.
        result := @schema@.post_local_step(next_call, next_name, next_headers, NULL, '0');
    ELSE
        result := @schema@.post_local_step(next_call, next_name, next_headers, its_claim, hold);
        next_id := result.posted;
        sender := result.me;
    END IF;
END $$;
