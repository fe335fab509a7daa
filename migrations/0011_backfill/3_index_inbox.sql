-- The last row of each sender's key.
CREATE INDEX CONCURRENTLY IF NOT EXISTS inbox_key_tail ON @schema@.inbox (ordering_key, sender)
WHERE ordering_key IS NOT NULL AND next IS NULL;
