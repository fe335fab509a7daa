//! The programs of an earlier release, built from the checkout's git history.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{process::output, python};

pub struct Release {
    source: PathBuf,
}

impl Release {
    /// Release 0.1.0. The first use compiles it under `target`, which takes some minutes.
    pub fn first() -> Self {
        Self::build("2172c73")
    }

    fn build(commit: &str) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let source = root.join("target/releases").join(commit);
        let archive = source.join("source.tar");
        fs::create_dir_all(&source).expect("to write in target");
        output(
            Command::new("git")
                .args(["archive", commit, "--output"])
                .arg(&archive)
                .current_dir(&root),
        );
        output(
            Command::new("tar")
                .arg("-xf")
                .arg(&archive)
                .current_dir(&source),
        );
        println!("Building the release at {commit}.");
        let mut cargo = Command::new("cargo");
        cargo.args(["build", "--locked", "--workspace", "--target-dir", "target"]);
        output(cargo.current_dir(&source));
        Self { source }
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.source.join("target/debug").join(name));
        command.current_dir("/");
        command
    }

    /// One of its Python scripts, by its path in the checkout.
    pub fn script(&self, path: &str) -> Command {
        let mut command = Command::new(python::script(path).get_program());
        command.arg(self.source.join(path));
        command
    }
}
