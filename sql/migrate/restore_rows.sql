-- Puts back the rows that the schema cannot work without. A schema-only dump loses them, and so does a
-- test suite that truncates every table.
INSERT INTO @schema@.migration (version) SELECT generate_series(1, @version@)
WHERE NOT EXISTS (SELECT FROM @schema@.migration);
INSERT INTO @schema@.lease (fence, expires_at, steady_since) SELECT 0, '-infinity', '-infinity'
WHERE NOT EXISTS (SELECT FROM @schema@.lease);
INSERT INTO @schema@.service (name, queue) VALUES ('@service@', 'outbox.@service@') ON CONFLICT DO NOTHING;
