use outbox_lib::Worker;
use shop::billing;

fn main() -> anyhow::Result<()> {
    let pool = service::pool()?;
    service::make_tables(&pool, billing::TABLES)?;
    service::run(billing::handlers(Worker::new(pool)), None)
}
