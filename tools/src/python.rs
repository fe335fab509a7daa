//! Runs Python scripts of the checkout, each folder's with its own `requirements.txt`.

use std::{fs, path::Path, process::Command};

use crate::process::try_output;

/// `path` is from the checkout's root. The first use installs the requirements under `target`.
pub fn script(path: &str) -> Command {
    try_script(path).unwrap_or_else(|problem| panic!("{problem}"))
}

/// It fails if the requirements cannot be installed.
pub fn try_script(path: &str) -> Result<Command, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folder = Path::new(path).parent().expect("a folder");
    let (requirements, venv) = (
        root.join(folder).join("requirements.txt"),
        root.join("target/python").join(folder),
    );
    let wanted = fs::read(&requirements).expect("the requirements");
    if fs::read(venv.join("installed")).ok().as_ref() != Some(&wanted) {
        println!(
            "Installing the requirements of {} with pip.",
            folder.display()
        );
        try_output(Command::new("python3").args(["-m", "venv"]).arg(&venv))?;
        try_output(
            Command::new(venv.join("bin/pip"))
                .args(["install", "--requirement"])
                .arg(requirements),
        )?;
        fs::write(venv.join("installed"), wanted).expect("to write in target");
    }
    let mut command = Command::new(venv.join("bin/python"));
    command.arg(root.join(path));
    Ok(command)
}
