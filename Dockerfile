FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package outbox-relay --package shop

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libpq5 \
    && rm -rf /var/lib/apt/lists/*
USER 65534:65534

FROM base AS shop
COPY --from=build /src/target/release/shop-orders /src/target/release/shop-stock /src/target/release/shop-billing /usr/local/bin/

FROM base AS relay
COPY --from=build /src/target/release/outbox-relay /usr/local/bin/
HEALTHCHECK --interval=5s --timeout=5s --start-period=10s CMD ["outbox-relay", "probe"]
ENTRYPOINT ["outbox-relay"]
CMD ["run"]
