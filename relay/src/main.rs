//! The sidecar that moves a service's messages between its database and RabbitMQ.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

/// Messages are made on one thread and freed on another, which the system's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc keeps freed memory for a second, so a stream of large payloads would take the relay past
/// its memory limit. A block above this size goes back to the system as soon as it is freed.
const LARGEST_KEPT: (&str, &str) = ("MIMALLOC_ARENA_MAX_OBJECT_SIZE", "4MiB");

fn main() -> ExitCode {
    limit_kept_blocks();
    outbox_relay::main()
}

/// Safe code can set it only through the environment, which mimalloc reads before `main`. So the
/// program replaces itself, once. If that fails, it goes on as it is.
fn limit_kept_blocks() {
    let (name, value) = LARGEST_KEPT;
    let mut arguments = env::args_os();
    if env::var_os(name).is_none()
        && let (Ok(program), Some(first)) = (env::current_exe(), arguments.next())
    {
        let mut again = Command::new(program);
        drop(again.arg0(first).args(arguments).env(name, value).exec());
    }
}
