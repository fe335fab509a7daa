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
/// its memory limit. With these, a large block goes back to the system at once, and the rest sooner.
/// A much shorter delay would cost a page fault for most messages.
const ALLOCATOR_SETTINGS: [(&str, &str); 2] = [
    ("MIMALLOC_ARENA_MAX_OBJECT_SIZE", "4MiB"),
    ("MIMALLOC_PURGE_DELAY", "200"),
];

fn main() -> ExitCode {
    configure_allocator();
    outbox_relay::main()
}

/// Safe code can do that only through the environment, which mimalloc reads before `main`. So the
/// program replaces itself, once. If that fails, it goes on as it is.
fn configure_allocator() {
    let is_unset = |(name, _): &(&str, &str)| env::var_os(name).is_none();
    let missing = Vec::from_iter(ALLOCATOR_SETTINGS.into_iter().filter(is_unset));
    let mut arguments = env::args_os();
    if !missing.is_empty()
        && let (Ok(program), Some(first)) = (env::current_exe(), arguments.next())
    {
        let mut again = Command::new(program);
        drop(again.arg0(first).args(arguments).envs(missing).exec());
    }
}
