-- Rewrites inbox rows that only workers and the relay touch, so it can take its time.
-- The old relay is fenced out, and the new one starts only after this.

-- Finishing a row wakes the next of its line, so no row may finish while the lines change.
DO $$ BEGIN PERFORM FROM @schema@.inbox WHERE claim IS NOT NULL FOR UPDATE; END $$;

-- Version 9 put all senders of one key in one line. Each sender gets its own, in the same order.
WITH shared_key AS (
    SELECT ordering_key FROM @schema@.inbox WHERE ordering_key IS NOT NULL
    GROUP BY ordering_key HAVING min(sender) <> max(sender)
), line AS (
    SELECT id, lead(id) OVER own_line AS next, lag(id) OVER own_line IS NULL AS is_first
    FROM @schema@.inbox JOIN shared_key USING (ordering_key)
    WINDOW own_line AS (PARTITION BY ordering_key, sender ORDER BY id)
)
UPDATE @schema@.inbox i
SET next = line.next, run_at = coalesce(i.run_at, CASE WHEN line.is_first AND NOT i.dead THEN now() END)
FROM line WHERE i.id = line.id AND (line.is_first OR i.next IS DISTINCT FROM line.next);

-- A message with no type and no routing key is now named after its exchange.
UPDATE @schema@.inbox SET name = exchange WHERE name = '';
UPDATE @schema@.dead_letter SET name = exchange WHERE name = '' AND origin = 'inbox';

-- The old guard calls this, and a write may have been inside the old guard as migration 12 committed.
DROP FUNCTION @schema@.acting;
-- The old `receive` depended on this one until migration 12 replaced it.
DROP FUNCTION @schema@.receive_all(@schema@.delivery[], timestamptz);

-- The second row of each line is the oldest of those that wait behind another. It gives them their age.
UPDATE @schema@.inbox SET due_at = received_at
WHERE id IN (SELECT next FROM @schema@.inbox WHERE run_at IS NOT NULL OR dead);

UPDATE @schema@.subscription SET matcher = @schema@.topic_matcher(pattern);

-- What version 9 has delayed can be withdrawn too. A message that is due may have been published already.
INSERT INTO @schema@.delayed (due, place, is_in_inbox, message_id)
SELECT due, position, false, message_id FROM @schema@.message
WHERE due > clock_timestamp() AND (headers ? 'outbox-attempt') IS NOT TRUE
UNION ALL
SELECT run_at, id, true, message_id FROM @schema@.inbox
WHERE run_at > clock_timestamp() AND claimed_at IS NULL AND exchange = 'outbox.commands'
ON CONFLICT DO NOTHING;
