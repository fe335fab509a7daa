-- Becomes the primary key in migration 12.
CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS seen_identity ON @schema@.seen (sender, message_id, name);
