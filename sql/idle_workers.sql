-- Idle workers with the same handlers take turns to poll, so that the load stays flat as processes are added.
--
-- A turn only says when to look. Any worker may claim at any time, so a wrong list can only delay a message.

-- Notes that a worker is alive. Returns its place among those with these names, how many they are, and the time.
CREATE OR REPLACE FUNCTION @schema@.join_pollers(
    worker uuid, names text[], OUT place bigint, OUT pollers bigint, OUT milliseconds bigint
) LANGUAGE plpgsql @indexes_only@ @brief_waits@ AS $$
DECLARE
    its_names bigint := hashtextextended(ARRAY(SELECT unnest(names) ORDER BY 1)::text, 0);
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    -- Workers call this every 4 s. A time in the future comes from a wrong clock.
    DELETE FROM @schema@.poller WHERE id = ANY (ARRAY(
        SELECT id FROM @schema@.poller WHERE seen_at NOT BETWEEN now() - interval '10 s' AND now() + interval '10 s'
        ORDER BY id FOR UPDATE SKIP LOCKED));
    INSERT INTO @schema@.poller (id, names_hash, seen_at) VALUES (worker, its_names, now())
    ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at;
    SELECT count(*) FILTER (WHERE id < worker), count(*) INTO place, pollers
    FROM (SELECT id FROM @schema@.poller WHERE names_hash = its_names ORDER BY id) alike;
    milliseconds := extract(epoch FROM clock_timestamp()) * 1000;
END $$;
