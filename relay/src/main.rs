//! The sidecar that moves a service's messages between its database and RabbitMQ.

mod advice;
mod alerts;
mod amqp;
mod announce;
mod cli;
mod console;
mod consume;
mod daemon;
mod database;
mod doctor;
mod envelope;
mod foreign;
mod http;
mod lease;
mod observe;
mod ownership;
mod publish;
mod retention;
mod settings;
mod subscriptions;
mod timers;
mod troubles;

use std::{io, process::ExitCode};

/// Messages are made on one thread and freed on another, which the system's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match cli::run() {
        Ok(code) => code,
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", cli::output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
