-- Finds the oldest message among those that are postponed, retried or behind their key.
CREATE INDEX CONCURRENTLY IF NOT EXISTS inbox_age ON @schema@.inbox (due_at)
WHERE due_at IS NOT NULL AND claim IS NULL AND NOT dead;
