-- The last row of each sender's key, newest first. Unlike `id`, `-id` cannot lead the planner to the primary key.
CREATE INDEX CONCURRENTLY IF NOT EXISTS inbox_key_tail ON @schema@.inbox (ordering_key, sender, (-id))
WHERE ordering_key IS NOT NULL AND next IS NULL;
