-- Notices to sagas whose commands wait for a paused or limited name, so that the wait uses none of their retries.
--
-- An orchestrator that understands notices puts its step's timeout in the header `outbox-accepts-waiting`. A notice
-- asks it to wait for that timeout and a little more, and the next notice leaves after that little more. So if the
-- notices stop, the step times out as usual. They come less often as the wait grows.

-- Whether a name's messages wait on purpose. Those of a limited name with no worker do not.
CREATE OR REPLACE FUNCTION @schema@.waits_on_purpose(the_name text) RETURNS boolean LANGUAGE sql STABLE
RETURN @schema@.is_paused(the_name)
    OR EXISTS (SELECT FROM @schema@.handler WHERE name = the_name AND seen_at > now() - interval '10 seconds');

-- Notes the sagas' commands among a name's next ready rows. Returns the last row that it looked at, if more may follow.
CREATE OR REPLACE FUNCTION @schema@.find_waiting_calls(
    the_name text, after_time timestamptz, after_id bigint, until timestamptz, OUT last_time timestamptz,
    OUT last_id bigint
) LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    max_rows CONSTANT integer := 2000;
    me text := (SELECT name FROM @schema@.service);
BEGIN
    IF NOT @schema@.waits_on_purpose(the_name) THEN
        RETURN;
    END IF;
    WITH page AS MATERIALIZED (
        SELECT id, run_at, @schema@.saga_awaits(call) AND (sender = me OR headers ? 'outbox-accepts-waiting')
            AND NOT @schema@.is_before(headers ->> 'outbox-expires', clock_timestamp()) AS needs_notice
        FROM @schema@.inbox
        WHERE name = the_name AND (run_at, id) > (after_time, after_id) AND run_at <= until
          AND claim IS NULL AND NOT suspect
        ORDER BY run_at, id LIMIT max_rows
    ), noted AS (
        INSERT INTO @schema@.waiting_call (inbox_id, next_notice_at) SELECT id, run_at FROM page WHERE needs_notice
        ON CONFLICT DO NOTHING
    )
    SELECT run_at, id INTO last_time, last_id FROM page ORDER BY run_at, id OFFSET max_rows - 1;
END $$;

-- The orchestrator's side: a step neither times out, nor counts as expired, for this much longer.
CREATE OR REPLACE FUNCTION @schema@.extend_call(waiting @schema@.call_id, wait interval)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    UPDATE @schema@.saga_call
    SET deadline = CASE WHEN deadline IS NOT NULL THEN greatest(deadline, clock_timestamp() + wait) END,
        expires_at = greatest(expires_at, clock_timestamp() + wait)
    WHERE ctid = (
        SELECT ctid FROM @schema@.saga_call
        WHERE saga_id = (waiting).id AND step = (waiting).step AND (call = @schema@.format_call(waiting)) IS TRUE
        FOR UPDATE SKIP LOCKED);
END $$;

-- Sends the notices that are due, and moves each command's expiry by as much. Returns whether more may be due.
--
-- They go on after a name is resumed, until the command's turn comes.
CREATE OR REPLACE FUNCTION @schema@.send_waiting_notices() RETURNS boolean
LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    max_rows CONSTANT integer := 500;
    moment timestamptz := clock_timestamp();
    due bigint[] := ARRAY(
        SELECT inbox_id FROM @schema@.waiting_call WHERE next_notice_at <= moment ORDER BY next_notice_at LIMIT max_rows);
    its_id bigint;
    m record;
    until_next interval;
    wait interval;
BEGIN
    FOREACH its_id IN ARRAY due LOOP
        SELECT run_at, name, sender, call, headers INTO m FROM @schema@.inbox
        WHERE id = its_id AND (claim IS NULL AND run_at <= moment) IS TRUE FOR UPDATE SKIP LOCKED;
        IF NOT FOUND OR NOT @schema@.waits_on_purpose(m.name) OR @schema@.is_before(m.headers ->> 'outbox-expires', moment)
        THEN
            DELETE FROM @schema@.waiting_call WHERE inbox_id = its_id;
            CONTINUE;
        END IF;
        until_next := least(greatest((moment - m.run_at) / 2, '1 second'), '5 minutes');
        wait := until_next + coalesce(@schema@.milliseconds(m.headers ->> 'outbox-accepts-waiting'), '10 seconds');
        UPDATE @schema@.waiting_call SET next_notice_at = moment + until_next WHERE inbox_id = its_id;
        IF @schema@.is_before(m.headers ->> 'outbox-expires', moment + wait) THEN
            UPDATE @schema@.inbox
            SET headers = headers || jsonb_build_object('outbox-expires', @schema@.rfc3339(moment + wait))
            WHERE id = its_id;
        END IF;
        IF m.sender = (SELECT name FROM @schema@.service) THEN
            PERFORM @schema@.extend_call(m.call, wait);
        ELSE
            INSERT INTO @schema@.message (mandatory, name, exchange, routing_key, headers, properties, payload)
            VALUES (false, 'outbox.waiting', 'outbox.commands', m.sender,
                jsonb_build_object('outbox-wait', (extract(epoch FROM wait) * 1000)::bigint),
                jsonb_build_object('correlation_id', @schema@.format_call(m.call)), '');
        END IF;
    END LOOP;
    RETURN cardinality(due) = max_rows;
END $$;
