-- The bindings of this service's queue. One that is not `wanted` stays until the relay has unbound it.

CREATE OR REPLACE FUNCTION @schema@.subscribe(exchange text DEFAULT 'outbox.events', pattern text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql @indexes_only@ AS $$
BEGIN
    PERFORM @schema@.check_name('exchange', exchange), @schema@.check_name('pattern', pattern);
    IF exchange = '' THEN
        PERFORM @schema@.reject('exchange', 'is empty, and the default exchange takes no bindings: name another');
    END IF;
    INSERT INTO @schema@.subscription AS s (exchange, pattern) VALUES (exchange, pattern)
    ON CONFLICT ON CONSTRAINT subscription_pkey DO UPDATE SET wanted = true WHERE NOT s.wanted;
END $$;

CREATE OR REPLACE FUNCTION @schema@.unsubscribe(exchange text DEFAULT 'outbox.events', pattern text DEFAULT NULL)
RETURNS void LANGUAGE sql AS $$
    SELECT @schema@.check_name('pattern', pattern);
    UPDATE @schema@.subscription s SET wanted = false
    WHERE (s.exchange, s.pattern) = (unsubscribe.exchange, unsubscribe.pattern);
$$;
