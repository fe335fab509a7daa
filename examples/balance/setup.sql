CREATE TABLE users (id bigint PRIMARY KEY, balance bigint NOT NULL, version bigint NOT NULL);
INSERT INTO users VALUES (1, 0, 0);
-- A message that no queue listens to is a failure, so let the service hear its own event.
SELECT outbox.subscribe(pattern => 'balance.*');
