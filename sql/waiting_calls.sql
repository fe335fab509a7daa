-- Notices to sagas whose commands wait for a paused or limited name, so that the wait uses none of their retries.
--
-- An orchestrator that understands notices puts its step's timeout in the header `outbox-accepts-waiting`. A notice
-- asks it to wait for that timeout and a little more, and the next notice leaves after that little more. So if the
-- notices stop, the step times out as usual. They come less often as the wait grows.
--
-- A person may resolve a step once its command has expired. So only the orchestrator may move that expiry. It answers
-- each notice `outbox.waiting` with an `outbox.extended`, which has the new time.

-- Whether a name's messages wait on purpose. Those of a limited name with no worker do not.
CREATE OR REPLACE FUNCTION @schema@.waits_on_purpose(the_name text) RETURNS boolean LANGUAGE sql STABLE
RETURN @schema@.is_paused(the_name) OR @schema@.has_worker(the_name);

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

CREATE OR REPLACE FUNCTION @schema@.send_notice(service text, name text, about @schema@.call_id, headers jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF service = (SELECT s.name FROM @schema@.service s) THEN
        PERFORM @schema@.hear_notice(service, name, about, headers);
    ELSE
        INSERT INTO @schema@.message (mandatory, name, exchange, routing_key, headers, properties, payload)
        VALUES (false, name, 'outbox.commands', service, headers,
            jsonb_build_object('correlation_id', @schema@.format_call(about)), '');
    END IF;
END $$;

-- `outbox-place` is the command's id in the participant's inbox.
CREATE OR REPLACE FUNCTION @schema@.hear_notice(
    its_sender text, its_name text, about @schema@.call_id, its_headers jsonb
) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    until timestamptz := clock_timestamp() + @schema@.milliseconds(its_headers ->> 'outbox-wait');
    place bigint := substring(its_headers ->> 'outbox-place' FROM '^[0-9]{1,18}$');
    c @schema@.saga_call;
BEGIN
    IF its_name = 'outbox.extended' THEN
        UPDATE @schema@.inbox SET headers = headers || jsonb_build_object('outbox-expires', its_headers -> 'outbox-expires')
        WHERE id = (
            SELECT id FROM @schema@.inbox
            WHERE id = place AND (call = about
                AND @schema@.is_before(headers ->> 'outbox-expires', @schema@.parse_time(its_headers ->> 'outbox-expires'))) IS TRUE
            FOR UPDATE SKIP LOCKED);
        RETURN;
    END IF;
    UPDATE @schema@.saga_call
    SET deadline = greatest(deadline, until),
        expires_at = greatest(expires_at, CASE WHEN expires_at > clock_timestamp() THEN until END)
    WHERE ctid = (
        SELECT ctid FROM @schema@.saga_call
        WHERE saga_id = (about).id AND step = (about).step
          AND (call = @schema@.format_call(about) AND deadline IS NOT NULL) IS TRUE
        FOR UPDATE SKIP LOCKED)
    RETURNING * INTO c;
    IF c.expires_at >= until THEN
        PERFORM @schema@.send_notice(its_sender, 'outbox.extended', about,
            jsonb_build_object('outbox-place', place, 'outbox-expires', @schema@.rfc3339(c.expires_at)));
    END IF;
END $$;

-- Sends the notices that are due. Returns whether more may be.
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
        WHERE id = its_id AND (claim IS NULL AND run_at <= moment) IS TRUE;
        IF NOT FOUND OR NOT @schema@.waits_on_purpose(m.name) OR @schema@.is_before(m.headers ->> 'outbox-expires', moment)
        THEN
            DELETE FROM @schema@.waiting_call WHERE inbox_id = its_id;
            CONTINUE;
        END IF;
        until_next := least(greatest((moment - m.run_at) / 2, '1 second'), '5 minutes');
        wait := until_next + coalesce(@schema@.milliseconds(m.headers ->> 'outbox-accepts-waiting'), '10 seconds');
        UPDATE @schema@.waiting_call SET next_notice_at = moment + until_next WHERE inbox_id = its_id;
        PERFORM @schema@.send_notice(m.sender, 'outbox.waiting', m.call,
            jsonb_build_object('outbox-wait', (extract(epoch FROM wait) * 1000)::bigint, 'outbox-place', its_id));
    END LOOP;
    RETURN cardinality(due) = max_rows;
END $$;
