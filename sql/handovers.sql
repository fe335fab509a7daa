-- How a listener takes over from a plain handler, while old and new code run side by side.
--
-- The two share one copy of each event. It has the handler's name while a worker with that handler is alive, and
-- the listener's name otherwise. The listener's workers claim both names.
--
-- A listener has its own key lines, but earlier events of a key may still wait in the plain handlers' line. Old code
-- needs its events there too. Such a key has a row in `shared_line`, and all of the listener's events for it join the
-- plain line. The row goes once the old code has gone and that line is empty.

-- The names whose rows are claimed under this one: those of the handlers that it has replaced, and then its own.
CREATE OR REPLACE FUNCTION @schema@.names_under(the_name text) RETURNS text[] LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT pattern FROM @schema@.subscription
        WHERE listener <> '' AND wanted AND replaces_handler AND listener = the_name) || the_name;
END $$;

-- The listener that has replaced the handler of this name, or NULL.
CREATE OR REPLACE FUNCTION @schema@.successor_of(the_name text) RETURNS text LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN (SELECT min(listener) FROM @schema@.subscription
        WHERE listener <> '' AND wanted AND replaces_handler AND pattern = the_name);
END $$;

-- The names whose limits cover a row of this name. Old workers obey the listener's too, or else old and new
-- workers together would get twice the limit.
CREATE OR REPLACE FUNCTION @schema@.names_over(the_name text) RETURNS text[] LANGUAGE sql STABLE
RETURN array_remove(ARRAY[the_name, @schema@.successor_of(the_name)], NULL);

-- The names that a person's pause or limit of this name changes. A listener and the handlers that it has replaced
-- do the same work, so they change as one. Call it before locking any of their rows in `control`.
--
-- It locks the handler's subscription, which a handover updates. So a change is either copied to the listener by the
-- handover, or made to both names after it. Under a snapshot from before the handover, it fails.
CREATE OR REPLACE FUNCTION @schema@.lock_controls(the_name text) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema@.subscription WHERE pattern = the_name AND listener = '' AND wanted FOR SHARE;
    RETURN QUERY SELECT unnest(@schema@.names_under(coalesce(@schema@.successor_of(the_name), the_name))) ORDER BY 1;
END $$;

CREATE OR REPLACE FUNCTION @schema@.has_worker(the_name text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM @schema@.handler WHERE name = the_name AND seen_at > now() - interval '10 seconds');

CREATE OR REPLACE FUNCTION @schema@.is_line_busy(its_sender text, its_key text, its_line text)
RETURNS boolean LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN (SELECT true FROM @schema@.inbox
        WHERE ordering_key = its_key AND sender = its_sender AND next IS NULL AND line = its_line
        ORDER BY -id LIMIT 1) IS TRUE;
END $$;

-- Intake shares this advisory lock, and the start of a handover takes it alone.
CREATE OR REPLACE FUNCTION @schema@.intake_lock() RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended('@schema@.inbox', 0);

-- It reads the whole inbox, once.
CREATE OR REPLACE FUNCTION @schema@.begin_handover(event_name text, successor text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    why text := format('the listener %s has replaced the handler of %s', successor, event_name);
BEGIN
    -- For lock_controls. It comes first, so that intake goes on while this waits for a person's transaction.
    UPDATE @schema@.subscription SET wanted = true WHERE pattern = event_name AND listener = '' AND wanted;
    PERFORM pg_advisory_xact_lock(@schema@.intake_lock());
    INSERT INTO @schema@.shared_line (ordering_key, sender, listener)
    SELECT DISTINCT ordering_key, sender, successor FROM @schema@.inbox
    WHERE name = event_name AND ordering_key IS NOT NULL
    ON CONFLICT DO NOTHING;
    -- A deploy must not end a pause or a limit that a person has set.
    IF @schema@.is_paused(event_name) OR @schema@.is_paused(successor) THEN
        PERFORM @schema@.pause(successor, why);
    END IF;
    PERFORM @schema@.set_limit(successor, coalesce(l.set_rate, h.set_rate), coalesce(l.set_period, h.set_period),
        coalesce(l.set_concurrency, h.set_concurrency), why)
    FROM (SELECT) one
    LEFT JOIN @schema@.control l ON l.name = successor
    LEFT JOIN @schema@.control h ON h.name = event_name
    WHERE num_nonnulls(l.set_rate, h.set_rate, l.set_concurrency, h.set_concurrency) > 0;
END $$;

-- Decides, for these deliveries' keys, which listeners share the plain line. Returns whether any has replaced a handler.
CREATE OR REPLACE FUNCTION @schema@.choose_lines(deliveries @schema@.delivery[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    handover record;
BEGIN
    FOR handover IN
        SELECT listener, bool_or(@schema@.has_worker(pattern)) AS has_old_worker FROM @schema@.subscription
        WHERE listener <> '' AND wanted AND replaces_handler GROUP BY listener
    LOOP
        IF handover.has_old_worker THEN
            INSERT INTO @schema@.shared_line (ordering_key, sender, listener)
            SELECT key, sender, handover.listener
            FROM (SELECT DISTINCT @schema@.stored_key(ordering_key) AS key, sender FROM unnest(deliveries)) keys
            WHERE key IS NOT NULL AND NOT @schema@.is_line_busy(sender, key, handover.listener)
            ON CONFLICT DO NOTHING;
        ELSE
            DELETE FROM @schema@.shared_line WHERE ctid = ANY (ARRAY(
                SELECT (SELECT ctid FROM @schema@.shared_line s
                        WHERE s.ordering_key = @schema@.stored_key(d.ordering_key) AND s.sender = d.sender
                          AND s.listener = handover.listener AND NOT @schema@.is_line_busy(s.sender, s.ordering_key, ''))
                FROM unnest(deliveries) d));
        END IF;
    END LOOP;
    RETURN FOUND;
END $$;

-- A listener's copy of an event. `replaces` says whether it has replaced this very event's handler.
CREATE OR REPLACE FUNCTION @schema@.copy_in_handover(event @schema@.delivery, its_listener text, replaces boolean)
RETURNS @schema@.event_copy LANGUAGE plpgsql STABLE AS $$
DECLARE
    key text := @schema@.stored_key(event.ordering_key);
    shares_line boolean := (
        SELECT true FROM @schema@.shared_line WHERE ordering_key = key AND sender = event.sender AND listener = its_listener);
BEGIN
    RETURN (
        CASE WHEN replaces AND @schema@.has_worker(event.name) THEN NULL ELSE its_listener END,
        -- A listener that had other events before the handover may have some of those waiting.
        CASE WHEN shares_line AND (replaces OR NOT @schema@.is_line_busy(event.sender, key, its_listener))
            THEN '' ELSE its_listener END)::@schema@.event_copy;
END $$;

-- Forgets some of the shared keys that have gone quiet.
CREATE OR REPLACE FUNCTION @schema@.prune_shared_lines(batch integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Intake must not be about to put a row in such a line.
    IF (SELECT true FROM @schema@.shared_line LIMIT 1) AND pg_try_advisory_xact_lock(@schema@.intake_lock()) THEN
        DELETE FROM @schema@.shared_line WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM (SELECT ctid, * FROM @schema@.shared_line LIMIT batch) s
            WHERE NOT @schema@.is_line_busy(sender, ordering_key, '')));
    END IF;
END $$;

-- For a worker that is about to add a listener. Returns the event, if there is one, whose plain handler this
-- listener may be meant to replace. `handled` are the names of the worker's own plain handlers.
CREATE OR REPLACE FUNCTION @schema@.handler_in_doubt(its_exchange text, its_pattern text, its_listener text, handled text[])
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT min(plain.pattern) FROM @schema@.subscription plain JOIN @schema@.handler h ON h.name = plain.pattern
    WHERE plain.exchange = its_exchange AND plain.listener = '' AND plain.wanted AND plain.pattern <> ALL (handled)
      AND @schema@.topic_matches(its_pattern, @schema@.topic_matcher(its_pattern), plain.pattern)
      AND @schema@.successor_of(plain.pattern) IS NULL
      AND NOT EXISTS (
          SELECT FROM @schema@.subscription
          WHERE (exchange, pattern, listener) = (its_exchange, its_pattern, its_listener) AND wanted)
$$;
