"""Times mq-bridge as an outbox relay, on DATABASE_URL and AMQP_URL. Prints one JSON object.

    mq_bridge_outbox.py drain COUNT [CONCURRENCY]    messages a second, from the first arrival
    mq_bridge_outbox.py idle COUNT                   median milliseconds from insert to arrival
"""
import json
import os
import random
import statistics
import sys
import time

import pika
import psycopg
from mq_bridge import Route

QUEUE = "mq_bridge_peer"
INSERT = "INSERT INTO peer_outbox (payload) SELECT convert_to(rpad(n::text, 256), 'UTF8') FROM generate_series(1, %s) n"

mode, count = sys.argv[1], int(sys.argv[2])
db = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
db.execute("DROP TABLE IF EXISTS peer_outbox")
db.execute("""CREATE TABLE peer_outbox (id bigserial PRIMARY KEY, payload bytea NOT NULL,
              locked_until timestamptz, created_at timestamptz DEFAULT now())""")
channel = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])).channel()
channel.queue_delete(QUEUE)
channel.queue_declare(QUEUE, durable=True)
route = Route.from_config({
    "input": {"sqlx": {"url": os.environ["DATABASE_URL"], "table": "peer_outbox", "delete_after_read": True}},
    "output": {"amqp": {"url": os.environ["AMQP_URL"], "queue": QUEUE, "no_declare_queue": True}},
    **({"concurrency": int(sys.argv[3])} if len(sys.argv) > 3 else {}),
})


def depth_reaches(wanted: int) -> int:
    for _ in range(15_000):
        depth: int = channel.queue_declare(QUEUE, passive=True).method.message_count
        if depth >= wanted:
            return depth
        time.sleep(0.02)
    sys.exit(f"mq-bridge delivered {depth} of {wanted}")


if mode == "drain":
    db.execute(INSERT, [count])
    db.execute("ANALYZE peer_outbox")
    route.start()
    head = depth_reaches(1)
    start, cpu = time.monotonic(), time.process_time() - time.thread_time()
    depth_reaches(count)
    result = {
        "per_second": (count - head) / (time.monotonic() - start),
        # This thread only polls the queue, so its time is left out.
        "cpu_us": 1e6 * (time.process_time() - time.thread_time() - cpu) / (count - head),
    }
else:
    route.start()
    deliveries = channel.consume(QUEUE, auto_ack=True)
    waits = []
    for _ in range(count):
        time.sleep(random.uniform(0.5, 1))
        start = time.monotonic()
        db.execute(INSERT, [1])
        next(deliveries)
        waits.append(time.monotonic() - start)
    result = {"median_ms": 1000 * statistics.median(waits)}
route.stop()
channel.queue_delete(QUEUE)
print(json.dumps(result))
