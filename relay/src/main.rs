//! The sidecar that moves a service's messages between its database and RabbitMQ.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

/// Messages are made on one thread and freed on another, which the system's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// For how many milliseconds mimalloc keeps freed memory. With its default of a second, a stream
/// of large payloads would take the relay past its memory limit.
const PURGE_DELAY: (&str, &str) = ("MIMALLOC_PURGE_DELAY", "10");

fn main() -> ExitCode {
    set_purge_delay();
    outbox_relay::main()
}

/// Safe code can set it only through the environment, which mimalloc reads before `main`. So the
/// program replaces itself, once. If that fails, it goes on as it is.
fn set_purge_delay() {
    let (name, value) = PURGE_DELAY;
    let mut arguments = env::args_os();
    if env::var_os(name).is_none()
        && let (Ok(program), Some(first)) = (env::current_exe(), arguments.next())
    {
        let mut again = Command::new(program);
        drop(again.arg0(first).args(arguments).env(name, value).exec());
    }
}
