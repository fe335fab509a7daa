-- Rows that have yet to be linked into their key's line.
CREATE INDEX CONCURRENTLY IF NOT EXISTS inbox_unlinked ON @schema@.inbox ((-id)) WHERE follows IS NOT NULL;
