# The shop example: three services, each with its own database and a relay beside it.
#
#   docker compose up --build --wait
#   curl -d '{"id": 1, "customer": 1, "sku": "tea", "cents": 500}' 127.0.0.1:8080/orders
#   docker compose exec orders-relay outbox-relay saga list
#
# RabbitMQ's management page is at http://127.0.0.1:15672, for the user shop with the password shop.
name: outbox-shop

x-relay: &relay
  build: { context: ., target: relay }
  restart: unless-stopped
  depends_on:
    postgres: { condition: service_healthy }
    rabbitmq: { condition: service_healthy }

x-service: &service
  build: { context: ., target: shop }
  restart: unless-stopped
  depends_on:
    postgres: { condition: service_healthy }

services:
  postgres:
    image: postgres:18
    environment: { POSTGRES_USER: shop, POSTGRES_PASSWORD: shop }
    configs:
      - { source: databases, target: /docker-entrypoint-initdb.d/databases.sql }
    volumes: [postgres:/var/lib/postgresql]
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, since the server that runs the first-time scripts listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shop]
      interval: 2s
      retries: 30

  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq
    environment: { RABBITMQ_DEFAULT_USER: shop, RABBITMQ_DEFAULT_PASS: shop }
    volumes: [rabbitmq:/var/lib/rabbitmq]
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 60

  orders:
    <<: *service
    command: shop-orders
    environment:
      DATABASE_URL: &orders postgres://shop:shop@postgres/orders
      SHOP_HTTP: 0.0.0.0:8080
      SHOP_STEP_TIMEOUT: 30s
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8080"]
      interval: 2s
      retries: 60
  orders-relay:
    <<: *relay
    environment: { DATABASE_URL: *orders, AMQP_URL: &broker "amqp://shop:shop@rabbitmq" }

  stock:
    <<: *service
    command: shop-stock
    environment: { DATABASE_URL: &stock "postgres://shop:shop@postgres/stock" }
  stock-relay:
    <<: *relay
    environment: { DATABASE_URL: *stock, AMQP_URL: *broker }

  billing:
    <<: *service
    command: shop-billing
    environment: { DATABASE_URL: &billing "postgres://shop:shop@postgres/billing" }
  billing-relay:
    <<: *relay
    environment: { DATABASE_URL: *billing, AMQP_URL: *broker }

configs:
  databases:
    content: |
      CREATE DATABASE orders;
      CREATE DATABASE stock;
      CREATE DATABASE billing;

volumes:
  postgres:
  rabbitmq:
