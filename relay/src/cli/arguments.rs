//! Reads the flags, the environment and `.env`, with errors that hold no secret.

use std::{env, fs, process::ExitCode};

use anyhow::{Result, bail};
use clap::{Command, Parser};

/// The inner `Err` means that all has been said, such as the help.
pub fn parse<T: Parser>() -> Result<Result<T, ExitCode>> {
    match dotenvy::dotenv() {
        // dotenvy's own message quotes the line, which may hold a password.
        Err(dotenvy::Error::LineParse(part, _)) => bail!(
            "cannot read {}: write NAME=value, with the value in single quotes if it has spaces or quotes",
            line_with(&part).unwrap_or(".env".into())
        ),
        Err(error) if !error.not_found() => bail!("cannot read .env: {error}"),
        _ => {}
    }
    match without_empty_variables(T::command()).try_get_matches().and_then(|matches| T::from_arg_matches(&matches)) {
        Ok(parsed) => Ok(Ok(parsed)),
        Err(error) if error.use_stderr() => {
            eprint!("{}", with_variables(without_logins(&error.to_string()), &T::command()));
            Ok(Err(ExitCode::from(2)))
        }
        Err(help) => Ok(help.print().map(|()| Err(ExitCode::SUCCESS))?),
    }
}

/// Where the text that dotenvy stumbled on is. It may be a value, or several lines.
fn line_with(part: &str) -> Option<String> {
    let path = env::current_dir().ok()?.ancestors().map(|folder| folder.join(".env")).find(|path| path.is_file())?;
    let part = part.lines().next()?.trim();
    let is_it = |line: &str| !line.starts_with('#') && line.trim_end().ends_with(part);
    let index = fs::read_to_string(&path).ok()?.lines().position(is_it)?;
    Some(format!("line {} of {}", index + 1, path.display()))
}

/// A variable that is set to nothing counts as unset.
fn without_empty_variables(command: Command) -> Command {
    let is_empty = |name| env::var_os(name).is_some_and(|value| value.is_empty());
    let command = command
        .mut_args(|arg| if arg.get_env().map(ToOwned::to_owned).is_some_and(is_empty) { arg.env(None) } else { arg });
    command.mut_subcommands(without_empty_variables)
}

/// clap names only the flag, though the value may have come from its variable.
fn with_variables(message: String, command: &Command) -> String {
    let settings = command.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg.get_env()?.to_str()?)));
    let message = settings.fold(message, |message, (flag, variable)| {
        message
            .replace(&format!("for '--{flag} "), &format!("for {variable} or '--{flag} "))
            .replace(&format!("for '--{flag}'"), &format!("for {variable}"))
    });
    command.get_subcommands().fold(message, with_variables)
}

/// clap quotes an argument that it cannot place, and that may be a connection string.
fn without_logins(message: &str) -> String {
    let hide = |line: &str| match line.find("://").or(line.find("password")).zip(line.rfind('\'')) {
        Some((start, end)) if start < end => format!("{}…{}\n", &line[..start], &line[end..]),
        _ => format!("{line}\n"),
    };
    message.lines().map(hide).collect()
}
