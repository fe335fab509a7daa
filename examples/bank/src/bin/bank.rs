//! One of the two services: `bank east` or `bank west`.

use bank::{TABLES, bookkeeping, clearing, transfer};
use outbox_lib::Worker;

fn main() -> anyhow::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("east") => serve::<true, false>(),
        Some("west") => serve::<false, true>(),
        _ => anyhow::bail!("usage: bank east|west"),
    }
}

fn serve<const HERE: bool, const THERE: bool>() -> anyhow::Result<()> {
    let pool = service::pool()?;
    // The tables use `outbox.protect`, so the schema cannot wait for the relay.
    outbox_lib::migrate(&mut *pool.get()?, Some(if HERE { "east" } else { "west" }))?;
    service::make_tables(&pool, TABLES)?;
    let saga = transfer::<HERE, THERE>();
    service::run(
        clearing::<HERE>(bookkeeping::<HERE>(Worker::new(pool), true)).saga(&saga),
        None,
    )
}
