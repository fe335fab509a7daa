-- Switches to the new columns and to the functions in sql/. It fences out the workers and relays of version 9.
--
-- Writers wait while this runs, so nothing here may take time in proportion to a table's size.

DROP TRIGGER convert_row ON @schema@.inbox;
DROP TRIGGER convert_row ON @schema@.barrier;

-- psql takes this name for the start of a block, and then misreads the rest of a plain dump.
ALTER FUNCTION @schema@."begin" RENAME TO begin_handling;

-- These have new names or new arguments, or are no longer needed.
DROP FUNCTION
    @schema@.convert_inbox_row, @schema@.convert_barrier_row, @schema@.convert_call,
    @schema@.act_for, @schema@.attend, @schema@.body_of_reply, @schema@.bury_parked, @schema@.bury_unhandled,
    @schema@.claim, @schema@.complete_news, @schema@.direction_of, @schema@.generation_of, @schema@.is_saga_call,
    @schema@.lock_sagas, @schema@.news_of_reply, @schema@.park_saga, @schema@.post_to_saga, @schema@.step_of,
    @schema@.tell_saga, @schema@.unpark_saga,
    @schema@.due_calls, @schema@.read_page, @schema@.runnable, @schema@.store, @schema@.troubles,
    @schema@.waiting_since, @schema@.signal, @schema@.wait_call,
    @schema@.fail, @schema@.subscribe, @schema@.unsubscribe, @schema@.may_have_more;

-- NOT VALID spares a scan under the lock. Every row that is written from now on is checked.
ALTER TABLE @schema@.barrier DROP COLUMN command,
    ADD CHECK (state IN ('none', 'ok', 'refused', 'open', 'deferred', 'unknown')) NOT VALID;
ALTER TABLE @schema@.saga
    ADD CHECK (state IN ('running', 'compensating', 'stuck', 'completed', 'compensated')) NOT VALID;

ALTER TABLE @schema@.inbox DROP COLUMN call;
-- Set on commands whose sender wants an answer.
ALTER TABLE @schema@.inbox RENAME COLUMN typed_call TO call;
-- A handler may already have passed an old row's idempotency key on, so those rows keep the old form.
ALTER TABLE @schema@.inbox ADD COLUMN key_has_name boolean NOT NULL DEFAULT false;
ALTER TABLE @schema@.inbox ALTER COLUMN key_has_name SET DEFAULT true;
ALTER TABLE @schema@.inbox
    -- On a listener's copy of an event, `name` is the listener's, and this is the event's.
    ADD COLUMN message_name text,
    -- The listener whose key lines it stands in, or '' for those of the plain handlers.
    ADD COLUMN line text COLLATE "C" NOT NULL DEFAULT '',
    -- For how long its handler wants it retried, and how much of that it has used.
    ADD COLUMN retry_for interval,
    ADD COLUMN retried_for interval,
    -- It becomes a dead letter when its turn comes. See sql/batches.sql.
    ADD COLUMN is_in_doubt boolean NOT NULL DEFAULT false;
ALTER TABLE @schema@.dead_letter ADD COLUMN message_name text;
DROP INDEX @schema@.inbox_last_of_key, @schema@.saga_call_deadline;

ALTER TABLE @schema@.seen
    DROP CONSTRAINT seen_pkey,
    ADD CONSTRAINT seen_identity PRIMARY KEY USING INDEX seen_identity,
    ALTER COLUMN name DROP DEFAULT;

ALTER TYPE @schema@.claimed
    ADD ATTRIBUTE undone_key text,
    ADD ATTRIBUTE call @schema@.call_id,
    ADD ATTRIBUTE event_kind text,
    ADD ATTRIBUTE event_call @schema@.call_id,
    ADD ATTRIBUTE event_outcome text,
    ADD ATTRIBUTE event_has_locks boolean,
    ADD ATTRIBUTE message_name text,
    ADD ATTRIBUTE routing_key text,
    -- Under a rate limit: in how many seconds the next message of its name may start.
    ADD ATTRIBUTE next_start_in float8;

-- See sql/subscriptions.sql.
ALTER TABLE @schema@.subscription
    ADD COLUMN listener text COLLATE "C" NOT NULL DEFAULT '',
    ADD COLUMN replaces_handler boolean NOT NULL DEFAULT false,
    -- The pattern as a regular expression, if it has a wildcard.
    ADD COLUMN matcher text,
    DROP CONSTRAINT subscription_pkey,
    ADD PRIMARY KEY (exchange, pattern, listener);
CREATE INDEX subscription_listener ON @schema@.subscription (replaces_handler, listener) WHERE listener <> '' AND wanted;
-- Keys for which a listener still stands in the plain handlers' line. See sql/handovers.sql.
CREATE TABLE @schema@.shared_line (
    ordering_key text COLLATE "C",
    sender       text,
    listener     text COLLATE "C",
    PRIMARY KEY (ordering_key, sender, listener)
);
CREATE TYPE @schema@.event_copy AS (listener text, line text);

-- Delayed messages that can still be withdrawn. See sql/withdrawals.sql.
CREATE TABLE @schema@.delayed (
    due         timestamptz,
    -- Its position in the outbox, or its id in the inbox.
    place       bigint,
    is_in_inbox boolean,
    message_id  text COLLATE "C" NOT NULL,
    PRIMARY KEY (is_in_inbox, due, place)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX delayed_id ON @schema@.delayed (message_id);

-- Messages that are sent again and again. See sql/schedules.sql.
CREATE TABLE @schema@.recurring (
    name         text COLLATE "C" PRIMARY KEY,
    cron         text NOT NULL,
    time_zone    text NOT NULL,
    -- No tick up to this time is owed.
    since        timestamptz NOT NULL,
    -- The next tick; or sooner, if that has yet to be worked out.
    look_at      timestamptz NOT NULL,
    -- Why it cannot fire.
    error        text,
    mandatory    boolean NOT NULL,
    exchange     text NOT NULL,
    routing_key  text NOT NULL,
    ordering_key text,
    content_type text,
    headers      jsonb,
    properties   jsonb,
    payload      bytea NOT NULL
);
CREATE INDEX recurring_due ON @schema@.recurring (look_at);
CREATE INDEX recurring_failing ON @schema@.recurring (name) WHERE error IS NOT NULL;

-- Names that are paused or limited. See sql/limits.sql.
CREATE TABLE @schema@.control (
    name             text COLLATE "C" PRIMARY KEY,
    paused_at        timestamptz,
    -- What the code of the worker that started last says.
    code_rate        integer,
    code_period      interval,
    code_concurrency integer,
    -- What a person has set in its place.
    set_rate         integer,
    set_period       interval,
    set_concurrency  integer,
    -- The rate has been used up to this time.
    used_until       timestamptz
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);

-- The workers that are alive. See sql/idle_workers.sql.
CREATE TABLE @schema@.poller (
    id         uuid PRIMARY KEY,
    names_hash bigint NOT NULL,
    seen_at    timestamptz NOT NULL
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);

-- Sagas' commands in the inbox that wait for such a name. See sql/waiting_calls.sql.
CREATE TABLE @schema@.waiting_call (
    inbox_id       bigint PRIMARY KEY,
    next_notice_at timestamptz NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX waiting_call_due ON @schema@.waiting_call (next_notice_at);

-- With the saga's id, this names one value of its data. NULL until that first changes.
ALTER TABLE @schema@.saga ADD COLUMN data_changed_at timestamptz;
-- A row has one move. Its columns have the first line, and this has the others.
ALTER TABLE @schema@.saga_history ADD COLUMN more jsonb;

-- The items of a `for_each`, and the iterations of a `repeat`. See outbox-core/src/saga/items.rs.
CREATE TABLE @schema@.saga_item (
    saga_id uuid,
    number  integer,
    -- The loop's path.
    step    text,
    value   text,
    phases  jsonb,
    PRIMARY KEY (saga_id, step, number)
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02);

-- The signals that came with an id. See sql/signals.sql.
CREATE TABLE @schema@.saga_signal (
    saga_id  uuid,
    at       timestamptz NOT NULL,
    is_taken boolean NOT NULL,
    -- The numbers of the `for_each` items that it is for.
    items    integer[],
    name     text,
    id       text,
    payload  bytea NOT NULL,
    PRIMARY KEY (saga_id, items, name, id)
);
CREATE INDEX saga_signal_waiting ON @schema@.saga_signal (saga_id, items, at) WHERE NOT is_taken;

-- Releases that wait for a root saga's end, or for its children's. See sql/locks.sql.
CREATE TABLE @schema@.held_release (
    root_id     uuid,
    saga_id     uuid,
    check_until timestamptz NOT NULL,
    service     text,
    PRIMARY KEY (root_id, saga_id, service)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX held_release_checked ON @schema@.held_release (check_until);

-- Messages that were dropped on purpose. The relay moves these counts into its metrics.
CREATE TABLE @schema@.dropped (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    reason text NOT NULL,
    count  bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

-- What a relay or a worker keeps failing at. A row counts only while it is reported again and again.
CREATE TABLE @schema@.failure (
    reason  text,
    name    text,
    error   text NOT NULL,
    since   timestamptz NOT NULL,
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (reason, name)
);

-- A schema-only dump or a TRUNCATE loses the service's row, and keeps this comment with its name.
DO $$ BEGIN
    EXECUTE format('COMMENT ON COLUMN @schema@.service.name IS %L', (SELECT name FROM @schema@.service));
END $$;

ALTER TABLE @schema@.service
    -- Whether the last active relay had one.
    ADD COLUMN has_broker boolean,
    -- A listener's rows may outlast its subscription.
    ADD COLUMN has_had_listeners boolean NOT NULL DEFAULT false;

-- More about the cause. It never holds a payload, or a handler's error.
ALTER TABLE @schema@.alert ADD COLUMN detail text;

-- Under a publication, PostgreSQL refuses to delete from a table with no replica identity.
-- A primary key would need a rewrite of the table.
ALTER TABLE @schema@.audit REPLICA IDENTITY FULL;

-- The workers that last asked for this name are fenced out, and no upgraded one has asked since.
ALTER TABLE @schema@.handler ADD COLUMN is_outdated boolean NOT NULL DEFAULT false;
UPDATE @schema@.handler SET is_outdated = true WHERE seen_at > now() - interval '1 hour';

-- With another token, the claims in hand can record nothing. They run out as a dead worker's do, at no cost.
UPDATE @schema@.inbox SET claim = gen_random_uuid(), suspect = false WHERE claim IS NOT NULL;

ALTER TABLE @schema@.lease
    -- The last fence that was taken through take_lease, which checks the relay's version.
    ADD COLUMN checked_fence bigint NOT NULL DEFAULT 0,
    -- Which database last had the service's name on the broker, and when.
    -- See relay/src/duties/ownership.rs.
    ADD COLUMN owner text,
    ADD COLUMN owned_at timestamptz,
    -- When another consumer was first and last seen on the service's queue.
    ADD COLUMN rival_since timestamptz,
    ADD COLUMN rival_seen_at timestamptz,
    -- How many deliveries the last consumer may have left unacked. See relay/src/duties/consume/handover.rs.
    ADD COLUMN most_requeued integer NOT NULL DEFAULT 0;
-- A relay of version 9 has a prefetch of 1,000.
UPDATE @schema@.lease
SET fence = fence + 1, checked_fence = fence + 1, expires_at = least(expires_at, now()), most_requeued = 1000
WHERE fence > 0;
-- A relay of version 9 takes the lease with a plain UPDATE, and logs the name of this constraint.
ALTER TABLE @schema@.lease
    ADD CONSTRAINT "this relay is too old for the schema: upgrade it" CHECK (checked_fence = fence);
