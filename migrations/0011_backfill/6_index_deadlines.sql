-- Deadlines in four separate lists, so that a backlog in one holds up no other. See due_calls.
CREATE INDEX CONCURRENTLY IF NOT EXISTS saga_call_due
ON @schema@.saga_call ((position IS NOT NULL), (held_since IS NOT NULL), deadline) WHERE deadline IS NOT NULL;
