-- The bindings of this service's queue, and who gets the events that come through them.
--
-- A subscription with a `listener` gets a copy of each matching event, which is claimed under the listener's
-- name. The others are for plain handlers, which share one copy under the event's own name. A row that is not
-- `wanted` stays until the relay has unbound it.
--
-- A listener can replace a plain handler, and old and new code then run side by side for a while. So the two
-- share one copy. It has the handler's name while a worker with that handler is alive, and the listener's
-- workers claim that name too.

-- A topic pattern as a regular expression over words that each begin with a dot. NULL if it has no wildcard.
CREATE OR REPLACE FUNCTION @schema@.topic_matcher(pattern text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN (
    SELECT '^' || string_agg(CASE word
        WHEN '*' THEN '[.][^.]*'
        WHEN '#' THEN '(?:[.].*)?'
        ELSE '[.]' || regexp_replace(word COLLATE "C", '([[:punct:]])', E'\\\\\\1', 'g') END, '' ORDER BY place) || '$'
    FROM string_to_table(pattern, '.') WITH ORDINALITY words (word, place)
    HAVING bool_or(word IN ('*', '#'))
);

CREATE OR REPLACE FUNCTION @schema@.topic_matches(pattern text, matcher text, routing_key text)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN CASE WHEN matcher IS NULL THEN routing_key = pattern
    ELSE CASE routing_key WHEN '' THEN '' ELSE '.' || routing_key END ~ matcher END;

CREATE OR REPLACE FUNCTION @schema@.subscribe(
    exchange text DEFAULT 'outbox.events', pattern text DEFAULT NULL, listener text DEFAULT NULL,
    replaces_handler boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    PERFORM @schema@.check_name('exchange', exchange), @schema@.check_name('pattern', pattern);
    IF exchange = '' THEN
        PERFORM @schema@.reject('exchange', 'is empty, and the default exchange takes no bindings: name another');
    ELSIF listener !~ '^[[:alnum:]_.-]{1,100}$' OR starts_with(listener, 'outbox.') THEN
        PERFORM @schema@.reject('listener',
            'must have 1 to 100 letters, digits, ''_'', ''-'' or ''.'', and may not start with outbox.');
    ELSIF listener = pattern THEN
        PERFORM @schema@.reject('listener', 'has the name of its event: name it after what it does, such as email');
    ELSIF listener IS NOT NULL AND exchange = 'outbox.commands' THEN
        PERFORM @schema@.reject('exchange', 'has commands, which are never copied: handle them by their names');
    ELSIF replaces_handler AND (listener IS NULL OR @schema@.topic_matcher(pattern) IS NOT NULL) THEN
        PERFORM @schema@.reject('replaces_handler', 'is for a listener of one event: give a listener, and no wildcard');
    ELSIF replaces_handler AND EXISTS (
        SELECT FROM @schema@.subscription s
        WHERE s.listener <> '' AND s.wanted AND s.replaces_handler
          AND s.pattern = subscribe.pattern AND s.listener <> subscribe.listener)
    THEN
        PERFORM @schema@.reject('replaces_handler', 'is set on another listener of this event: only one can have it');
    END IF;
    INSERT INTO @schema@.subscription AS s (exchange, pattern, listener, replaces_handler, matcher)
    VALUES (exchange, pattern, coalesce(listener, ''), replaces_handler IS TRUE, @schema@.topic_matcher(pattern))
    ON CONFLICT ON CONSTRAINT subscription_pkey DO UPDATE
    SET wanted = true, replaces_handler = s.replaces_handler OR excluded.replaces_handler
    WHERE NOT s.wanted OR excluded.replaces_handler AND NOT s.replaces_handler;
END $$;

CREATE OR REPLACE FUNCTION @schema@.unsubscribe(
    exchange text DEFAULT 'outbox.events', pattern text DEFAULT NULL, listener text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.check_name('pattern', pattern);
    UPDATE @schema@.subscription s SET wanted = false, replaces_handler = false
    WHERE (s.exchange, s.pattern) = (unsubscribe.exchange, unsubscribe.pattern)
      AND s.listener = coalesce(unsubscribe.listener, '');
    -- This row would keep the plain copies coming. A worker that still has the handler writes it again.
    DELETE FROM @schema@.handler h WHERE h.name = pattern AND listener IS NULL;
END $$;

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

-- The subscriptions that an event has come through.
--
-- One from an exchange with no subscription has come through a binding that someone else made. Then only
-- the patterns count.
CREATE OR REPLACE FUNCTION @schema@.subscriptions_for(its_exchange text, routing_key text, its_name text)
RETURNS SETOF @schema@.subscription LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM @schema@.subscription
    WHERE exchange = its_exchange AND wanted
      AND (pattern = its_name OR @schema@.topic_matches(pattern, matcher, routing_key));
    IF NOT FOUND AND (SELECT true FROM @schema@.subscription WHERE exchange = its_exchange LIMIT 1) IS NULL THEN
        RETURN QUERY SELECT * FROM @schema@.subscription
        WHERE wanted AND (pattern = its_name OR @schema@.topic_matches(pattern, matcher, routing_key));
    END IF;
END $$;

-- The copies that intake makes of an event. One with no `listener` has the event's own name.
CREATE OR REPLACE FUNCTION @schema@.copies_of(event @schema@.delivery, known_tail bigint)
RETURNS @schema@.event_copy[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    copies @schema@.event_copy[];
    has_plain_subscription boolean;
    successor text;
    has_old_worker boolean;
    busy_lines text[];
BEGIN
    SELECT array_agg((listener, listener)::@schema@.event_copy) FILTER (WHERE listener <> '' AND NOT is_successor),
        bool_or(listener = ''), min(listener) FILTER (WHERE is_successor)
    INTO copies, has_plain_subscription, successor
    FROM (
        SELECT listener, bool_or(replaces_handler AND pattern = event.name) AS is_successor
        FROM @schema@.subscriptions_for(event.exchange, event.routing_key, event.name) GROUP BY listener) matching;
    IF successor IS NULL THEN
        -- A handler may get its events through a binding that someone else made.
        IF copies IS NULL OR has_plain_subscription OR (SELECT true FROM @schema@.handler WHERE name = event.name) THEN
            RETURN copies || (NULL, '')::@schema@.event_copy;
        END IF;
        RETURN copies;
    END IF;

    has_old_worker := (SELECT seen_at > now() - interval '10 seconds' FROM @schema@.handler WHERE name = event.name);
    -- Earlier events of its key may wait in either line, and it must follow them.
    busy_lines := ARRAY(
        SELECT line FROM @schema@.inbox
        WHERE ordering_key = @schema@.stored_key(event.ordering_key) AND sender = event.sender AND next IS NULL
          AND -id <= -coalesce(known_tail, 0));
    RETURN copies || (
        CASE WHEN has_old_worker THEN NULL ELSE successor END,
        CASE WHEN successor = ANY (busy_lines) THEN successor
             WHEN '' = ANY (busy_lines) OR has_old_worker THEN ''
             ELSE successor END)::@schema@.event_copy;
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
