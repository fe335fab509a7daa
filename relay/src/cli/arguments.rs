//! Reads the flags, the environment and `.env`, with errors that hold no secret.

use std::{env, fs, process::ExitCode};

use anyhow::{Result, bail};
use clap::Parser;

use crate::parser::{describe, without_empty_variables};

/// The inner `Err` means that all has been said, such as the help.
pub fn parse<T: Parser>() -> Result<Result<T, ExitCode>> {
    match dotenvy::dotenv() {
        // dotenvy's own message quotes the line, which may hold a password.
        Err(dotenvy::Error::LineParse(part, _)) => bail!(
            "cannot read {}: write NAME=value, with the value in single quotes if it has spaces \
             or quotes",
            line_with(&part).unwrap_or(".env".into())
        ),
        Err(error) if !error.not_found() => bail!("cannot read .env: {error}"),
        _ => {}
    }
    match without_empty_variables(T::command())
        .try_get_matches()
        .and_then(|matches| T::from_arg_matches(&matches))
    {
        Ok(parsed) => Ok(Ok(parsed)),
        Err(error) if error.use_stderr() => {
            eprint!("{}", describe(&error, &T::command()));
            Ok(Err(ExitCode::from(2)))
        }
        Err(help) => Ok(help.print().map(|()| Err(ExitCode::SUCCESS))?),
    }
}

/// Where the text that dotenvy stumbled on is. It may be a value, or several lines.
fn line_with(part: &str) -> Option<String> {
    let path = env::current_dir()
        .ok()?
        .ancestors()
        .map(|folder| folder.join(".env"))
        .find(|path| path.is_file())?;
    let part = part.lines().next()?.trim();
    let is_it = |line: &str| !line.starts_with('#') && line.trim_end().ends_with(part);
    let index = fs::read_to_string(&path).ok()?.lines().position(is_it)?;
    Some(format!("line {} of {}", index + 1, path.display()))
}
