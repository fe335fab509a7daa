-- One process at a time makes the tables.
SELECT pg_advisory_xact_lock(1);

CREATE TABLE IF NOT EXISTS wallets (
    customer bigint PRIMARY KEY,
    cents    bigint NOT NULL CHECK (cents >= 0),
    version  bigint NOT NULL DEFAULT 0
);
INSERT INTO wallets SELECT generate_series(1, 100), 1000000 ON CONFLICT DO NOTHING;

CREATE TABLE IF NOT EXISTS orders (
    id       bigint PRIMARY KEY,
    customer bigint NOT NULL,
    sku      text NOT NULL,
    cents    bigint NOT NULL,
    -- pending, approved or rejected
    status   text NOT NULL DEFAULT 'pending',
    -- The payment's reference, or why the order was rejected.
    note     text,
    tracking text
);
