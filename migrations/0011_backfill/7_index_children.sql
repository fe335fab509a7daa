-- The unfinished child sagas of each root saga. See `release`.
CREATE INDEX CONCURRENTLY IF NOT EXISTS saga_children
ON @schema@.saga ((trace ->> 'outbox-root-id')) WHERE trace ? 'outbox-root-id' AND ended_at IS NULL;
