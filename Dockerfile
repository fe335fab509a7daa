FROM rust:1.100-bookworm AS source
WORKDIR /src
COPY . .

FROM source AS build-shop
RUN cargo build --release --locked --package shop

FROM source AS build-relay
RUN cargo build --release --locked --package outbox-relay && strip target/release/outbox-relay

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libpq5 \
    && rm -rf /var/lib/apt/lists/*
USER 65534:65534

# The example's services, for docker-compose.yml.
FROM base AS shop
COPY --from=build-shop /src/target/release/shop-orders /src/target/release/shop-stock /src/target/release/shop-billing /usr/local/bin/

FROM base AS relay
COPY --from=build-relay /src/target/release/outbox-relay /usr/local/bin/
HEALTHCHECK --interval=5s --timeout=5s --start-period=10s CMD ["outbox-relay", "probe"]
ENTRYPOINT ["outbox-relay"]
CMD ["run"]
