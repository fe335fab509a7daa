use outbox_lib::Worker;
use shop::stock;

fn main() -> anyhow::Result<()> {
    let pool = service::pool()?;
    service::make_tables(&pool, stock::TABLES)?;
    service::run(stock::handlers(Worker::new(pool)), None)
}
