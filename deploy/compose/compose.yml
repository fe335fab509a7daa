# Paste these beside your own service, with its DATABASE_URL, and have it start after the schema is there:
#
#     depends_on:
#       outbox-migrate: { condition: service_completed_successfully }
services:
  outbox-migrate:
    image: outbox-relay:0.1.0
    command: migrate
    # The database may still be starting.
    restart: on-failure:20
    environment: &outbox
      DATABASE_URL: ${DATABASE_URL:?}
      AMQP_URL: ${AMQP_URL:?}
      OUTBOX_SERVICE: orders
  outbox-relay:
    image: outbox-relay:0.1.0
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    environment: *outbox
