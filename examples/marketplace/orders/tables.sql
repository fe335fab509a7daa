-- One process at a time makes the tables.
SELECT pg_advisory_xact_lock(1);

CREATE TABLE IF NOT EXISTS wallets (
    customer bigint PRIMARY KEY,
    cents    bigint NOT NULL CHECK (cents >= 0),
    version  bigint NOT NULL DEFAULT 0
);
-- Customer 0 has no money.
INSERT INTO wallets SELECT n, sign(n) * 10000000 FROM generate_series(0, 100) n ON CONFLICT DO NOTHING;

CREATE TABLE IF NOT EXISTS orders (
    id       bigint PRIMARY KEY,
    customer bigint NOT NULL,
    lines    jsonb NOT NULL,
    card     text,
    -- pending, approved or rejected
    status   text NOT NULL DEFAULT 'pending',
    -- What was paid.
    cents    bigint,
    -- The payment's reference, or why the order was rejected.
    note     text,
    tracking text
);

CREATE TABLE IF NOT EXISTS emails (order_id bigint NOT NULL, subject text NOT NULL, request_id text);
CREATE TABLE IF NOT EXISTS loyalty (customer bigint PRIMARY KEY, points bigint NOT NULL);
CREATE TABLE IF NOT EXISTS search_index (order_id bigint NOT NULL, event text NOT NULL);
CREATE TABLE IF NOT EXISTS reports (at timestamptz NOT NULL DEFAULT now(), cents bigint NOT NULL);
