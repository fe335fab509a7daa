//! How clap reads settings, and words its errors, for the program and for the embedded relay.

use std::env;

use clap::Command;

/// An error in terms of environment variables, and with no secret.
pub fn describe(error: &clap::Error, command: &Command) -> String {
    with_variables(without_logins(&error.to_string()), command)
}

/// A variable that is set to nothing counts as unset.
pub fn without_empty_variables(command: Command) -> Command {
    let is_empty = |name| env::var_os(name).is_some_and(|value| value.is_empty());
    let command = command.mut_args(|arg| {
        if arg.get_env().map(ToOwned::to_owned).is_some_and(is_empty) {
            arg.env(None)
        } else {
            arg
        }
    });
    command.mut_subcommands(without_empty_variables)
}

/// clap names only the flag, though the value may have come from its variable.
fn with_variables(message: String, command: &Command) -> String {
    let settings = command
        .get_arguments()
        .filter_map(|arg| Some((arg.get_long()?, arg.get_env()?.to_str()?)));
    let message = settings.fold(message, |message, (flag, variable)| {
        message
            .replace(
                &format!("for '--{flag} "),
                &format!("for {variable} or '--{flag} "),
            )
            .replace(&format!("for '--{flag}'"), &format!("for {variable}"))
    });
    command.get_subcommands().fold(message, with_variables)
}

/// clap quotes an argument that it cannot place, and that may be a connection string.
fn without_logins(message: &str) -> String {
    let hide = |line: &str| match line
        .find("://")
        .or(line.find("password"))
        .zip(line.rfind('\''))
    {
        Some((start, end)) if start < end => format!("{}…{}\n", &line[..start], &line[end..]),
        _ => format!("{line}\n"),
    };
    message.lines().map(hide).collect()
}
