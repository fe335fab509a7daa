//! The programs that the product is measured against.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Instant,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::{BasicProperties, options::BasicPublishOptions};
use outbox_dev::{
    Sandbox,
    client::{block_on, table, text},
    process::{Process, try_output},
    python,
};
use serde_json::Value;

/// What a peer has printed, or nothing if it cannot run on this machine.
pub struct Timed(Value);

impl Timed {
    /// NaN if the peer was skipped. Whatever is computed from it is then reported as skipped too.
    pub fn get(&self, figure: &str) -> f64 {
        self.0[figure].as_f64().unwrap_or(f64::NAN)
    }
}

/// A folder with what has been installed, or why that failed.
type Installed = LazyLock<Result<PathBuf, String>>;

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

static RUST_PEERS: Installed = LazyLock::new(|| {
    println!("Building the peers in tools/peers/rust.");
    let target = in_checkout("target/peers/rust");
    let mut build = Command::new("cargo");
    build
        .args(["build", "--release", "--locked", "--target-dir"])
        .arg(&target);
    try_output(build.current_dir(in_checkout("tools/peers/rust")))?;
    Ok(target.join("release"))
});

static NODE_PEERS: Installed = LazyLock::new(|| {
    println!("Installing the peers in tools/peers/node with npm.");
    let target = in_checkout("target/peers/node");
    fs::create_dir_all(&target).expect("to write in target");
    for file in ["package.json", "graphile_jobs.mjs"] {
        fs::copy(
            in_checkout("tools/peers/node").join(file),
            target.join(file),
        )
        .expect("to write in target");
    }
    let mut install = Command::new("npm");
    install.args(["install", "--ignore-scripts", "--no-audit", "--no-fund"]);
    try_output(install.current_dir(&target))?;
    Ok(target)
});

fn run(
    peer: &str,
    sandbox: Option<&Sandbox>,
    arguments: &[&str],
    command: impl FnOnce() -> Result<Command, String>,
) -> Timed {
    let mut command = match command() {
        Ok(command) => command,
        Err(problem) => {
            println!("{peer} is skipped: {}", problem.trim_end());
            return Timed(Value::Null);
        }
    };
    if let Some(sandbox) = sandbox {
        command.env("DATABASE_URL", &sandbox.database_url);
        command.env("AMQP_URL", &sandbox.amqp_url);
    }
    let mut process = Process::spawn(command.args(arguments));
    let has_succeeded = process.wait().success();
    let log = process.log();
    assert!(has_succeeded, "{peer} failed:\n{log}");
    let result = log
        .lines()
        .rev()
        .find_map(|line| serde_json::from_str(line).ok());
    Timed(result.expect("the peer's result"))
}

pub fn mq_bridge(sandbox: &Sandbox, arguments: &[&str]) -> Timed {
    run("mq-bridge", Some(sandbox), arguments, || {
        python::try_script("tools/peers/mq_bridge_outbox.py")
    })
}

pub fn graphile(sandbox: &Sandbox, count: u32, [mode, handler]: [&str; 2]) -> Timed {
    let arguments = [&count.to_string(), mode, handler];
    run("graphile-worker", Some(sandbox), &arguments, || {
        let mut node = Command::new("node");
        node.arg(NODE_PEERS.clone()?.join("graphile_jobs.mjs"));
        Ok(node)
    })
}

pub fn dbos(sandbox: &Sandbox, count: u32) -> Timed {
    run("dbos", Some(sandbox), &[&count.to_string()], || {
        Ok(Command::new(RUST_PEERS.clone()?.join("dbos_saga")))
    })
}

/// It is tuned, with one partition.
///
/// Its server looks for a newer release at every start, and no setting stops that. So it runs only
/// in a network namespace with nothing but loopback.
pub fn restate(count: u32, steps: &str) -> Timed {
    let isolated = |program: PathBuf| {
        let mut unshare = Command::new("unshare");
        unshare.args(["-rn", "sh", "-c", r#"ip link set lo up && exec "$0" "$@""#]);
        unshare.arg(program);
        unshare
    };
    run("Restate", None, &[&count.to_string(), steps, "1"], || {
        try_output(&mut isolated("true".into()))?;
        let processor = if cfg!(target_arch = "aarch64") {
            "arm64"
        } else {
            "x64"
        };
        let server =
            format!("node_modules/@restatedev/restate-server-linux-{processor}/bin/restate-server");
        let mut peer = isolated(RUST_PEERS.clone()?.join("restate_saga"));
        peer.env("RESTATE_SERVER", NODE_PEERS.clone()?.join(server));
        Ok(peer)
    })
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
