-- Batch handlers: many messages of one name in one transaction.
--
-- Only the first row of a key can be claimed. Nobody can run the rows behind it while it stands. So whoever holds its
-- claim may handle those too, with no claim of their own. They are its followers.

-- Up to `max_rows` followers of these rows, and about 8 MiB at most. Keys take turns, and each key's come in order.
--
-- A key's followers end at a row that needs anything but this handler. A name with a pause or a limit has none, since
-- only `claim` enforces those.
CREATE OR REPLACE FUNCTION @schema@.followers(ids bigint[], claim_name text, max_rows integer)
RETURNS TABLE (follower @schema@.inbox, idempotency_key text) LANGUAGE plpgsql STABLE @indexes_only@ AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE line AS (
        SELECT id, next, name, 0 AS size, 0 AS turn FROM @schema@.inbox
        WHERE id = ANY (ids) AND (next IS NOT NULL) IS TRUE
          AND NOT EXISTS (SELECT FROM @schema@.control c WHERE c.name IN (claim_name, inbox.name) OFFSET 0)
        UNION ALL
        SELECT behind.*, turn + 1 FROM line, LATERAL (
            SELECT id, next, name, octet_length(payload) FROM @schema@.inbox i
            WHERE id = line.next AND (i.name = line.name AND call IS NULL AND NOT is_in_doubt) IS TRUE OFFSET 0) behind
    ), taken AS (
        SELECT id, turn, sum(size) OVER (ORDER BY turn, id) AS total
        FROM (SELECT * FROM line WHERE turn > 0 LIMIT max_rows) first_ones
    )
    SELECT found.* FROM taken, LATERAL (
        SELECT i, @schema@.idempotency_key(i) FROM @schema@.inbox i WHERE i.id = taken.id OFFSET 0) found
    WHERE total <= 8388608 ORDER BY turn, taken.id;
END $$;

-- A follower's batch has ended its own transaction, so its writes may have committed. It must not run again. A dead
-- letter is always the first of its key, so it becomes one when its turn comes.
CREATE OR REPLACE FUNCTION @schema@.doubt_follower(id bigint, error text) RETURNS void
LANGUAGE plpgsql @indexes_only@ AS $$
DECLARE
    has_turn boolean;
BEGIN
    UPDATE @schema@.inbox i SET is_in_doubt = true, attempts = attempts + 1, error = doubt_follower.error
    WHERE i.id = doubt_follower.id AND (claim IS NULL AND NOT dead) IS TRUE RETURNING run_at IS NOT NULL INTO has_turn;
    IF has_turn THEN
        PERFORM @schema@.let_run(ARRAY[id]);
    END IF;
END $$;
