//! The programs that the product is measured against.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::{BasicProperties, options::BasicPublishOptions};
use outbox_dev::{
    Sandbox,
    client::{block_on, table, text},
    process::Process,
    python,
};
use serde_json::Value;

/// Runs one of the scripts in `tools/peers`, and returns the JSON that it prints.
pub fn python(sandbox: &Sandbox, script: &str, arguments: &[&str]) -> Value {
    let mut command = python::script(&format!("tools/peers/{script}"));
    command
        .args(arguments)
        .env("DATABASE_URL", &sandbox.database_url)
        .env("AMQP_URL", &sandbox.amqp_url);
    let mut peer = Process::spawn(&mut command);
    assert!(peer.wait().success(), "{script} failed");
    peer.log()
        .lines()
        .rev()
        .find_map(|line| serde_json::from_str(line).ok())
        .expect("the peer's result")
}

/// How fast the broker confirms messages like ours, with no database in the way.
pub fn ceiling(sandbox: &Sandbox, count: u32) -> f64 {
    const WINDOW: usize = 1000;
    let client = sandbox.client();
    let channel = &client.queue("ceiling").channel;
    let start = Instant::now();
    let publish = |number: u32| async move {
        let properties = BasicProperties::default()
            .with_headers(table([(
                "outbox-ordering-key",
                text(&(number % 10_000).to_string()),
            )]))
            .with_delivery_mode(2)
            .with_message_id(format!("{number:036}").into())
            .with_type("ceiling".into())
            .with_content_type("application/octet-stream".into())
            .with_app_id("orders".into())
            .with_timestamp(1);
        let mandatory = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        channel
            .basic_publish(
                "".into(),
                "ceiling".into(),
                mandatory,
                &[b' '; 256],
                properties,
            )
            .await?
            .await
    };
    let confirms = stream::iter(0..count).map(publish).buffer_unordered(WINDOW);
    let confirmed =
        block_on(confirms.try_fold(
            0,
            async |sum, confirm| Ok(sum + u32::from(confirm.is_ack())),
        ));
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(confirmed.expect("the broker to confirm"), count);
    f64::from(count) / seconds
}
