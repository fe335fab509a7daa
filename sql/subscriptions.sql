-- The bindings of this service's queue, and who gets the events that come through them.
--
-- A subscription with a `listener` gets a copy of each matching event, which is claimed under the listener's
-- name. The others are for plain handlers, which share one copy under the event's own name. A row that is not
-- `wanted` stays until the relay has unbound it.
-- handovers.sql has the rules for a listener that replaces a plain handler.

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

CREATE OR REPLACE FUNCTION @schema@.is_listener(name text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM @schema@.subscription WHERE listener <> '' AND wanted AND listener = name);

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
    ELSIF listener = pattern OR EXISTS (
        SELECT FROM @schema@.subscription s WHERE s.pattern = subscribe.listener AND wanted)
    THEN
        PERFORM @schema@.reject('listener',
            format('has the name of the event %s: name it after what it does, such as email', listener));
    ELSIF @schema@.is_listener(pattern) THEN
        PERFORM @schema@.reject('pattern', format('is the name of the listener %s: rename that listener', pattern));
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
    ELSIF listener IS NULL AND EXISTS (
        SELECT FROM @schema@.subscription s
        WHERE (s.exchange, s.pattern, s.listener) = (subscribe.exchange, subscribe.pattern, '') AND s.wanted)
    THEN
        -- The insert below would wait for any open transaction that has paused this name.
        RETURN;
    END IF;
    INSERT INTO @schema@.subscription AS s (exchange, pattern, listener, replaces_handler, matcher)
    VALUES (exchange, pattern, coalesce(listener, ''), replaces_handler IS TRUE, @schema@.topic_matcher(pattern))
    ON CONFLICT ON CONSTRAINT subscription_pkey DO UPDATE
    SET wanted = true, replaces_handler = s.replaces_handler OR excluded.replaces_handler
    WHERE NOT s.wanted OR excluded.replaces_handler AND NOT s.replaces_handler;
    IF FOUND AND replaces_handler THEN
        PERFORM @schema@.begin_handover(pattern, listener);
    END IF;
    UPDATE @schema@.service SET has_had_listeners = true WHERE listener IS NOT NULL AND NOT has_had_listeners;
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
CREATE OR REPLACE FUNCTION @schema@.copies_of(event @schema@.delivery, has_handovers boolean)
RETURNS @schema@.event_copy[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    copies @schema@.event_copy[];
    has_plain_subscription boolean;
    is_replaced boolean;
BEGIN
    SELECT array_agg(CASE WHEN has_handovers THEN @schema@.copy_in_handover(event, listener, replaces)
            ELSE (listener, listener)::@schema@.event_copy END) FILTER (WHERE listener <> ''),
        bool_or(listener = ''), bool_or(replaces)
    INTO copies, has_plain_subscription, is_replaced
    FROM (
        SELECT listener, bool_or(replaces_handler AND pattern = event.name) AS replaces
        FROM @schema@.subscriptions_for(event.exchange, event.routing_key, event.name) GROUP BY listener) matching;
    IF is_replaced THEN
        RETURN copies;
    -- A handler may get its events through a binding that someone else made.
    ELSIF copies IS NULL OR has_plain_subscription OR (SELECT true FROM @schema@.handler WHERE name = event.name) THEN
        RETURN copies || (NULL, '')::@schema@.event_copy;
    END IF;
    RETURN copies;
END $$;
