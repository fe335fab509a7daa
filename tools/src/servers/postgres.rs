use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use diesel::{Connection, PgConnection};
use nix::unistd::{Uid, User};

use super::{certificates::Certificates, folder_named_by, password};
use crate::{
    process::{Folder, Process, Signal, free_port, is_installed, output},
    wait_until,
};

const SCRAM: &str = "--auth=scram-sha-256";

fn programs() -> PathBuf {
    folder_named_by("OUTBOX_DEV_POSTGRES_BIN")
}

pub fn postgres_program(name: &str) -> Command {
    Command::new(programs().join(name))
}

/// PostgreSQL and PgBouncer refuse to run as root.
fn stand_in() -> Option<User> {
    Uid::effective().is_root().then(|| {
        User::from_name("nobody")
            .ok()
            .flatten()
            .expect("the user nobody")
    })
}

fn hand_over(path: &Path) {
    if let Some(user) = stand_in() {
        chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).expect("to hand a file over");
    }
}

fn unprivileged(mut command: Command, folder: &Folder) -> Command {
    hand_over(folder.path());
    if let Some(user) = stand_in() {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command.current_dir(folder.path()).env("LC_ALL", "C");
    command
}

pub struct Postgres {
    process: Option<Process>,
    pub port: u16,
    password: String,
    settings: Vec<String>,
    /// The library that shifts its clock, if it has one.
    faketime: Option<String>,
    programs: PathBuf,
    folder: Folder,
}

impl Postgres {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(settings: &[&str]) -> Self {
        Self::create(programs(), password(), SCRAM).boot_with(settings)
    }

    /// For the hundreds of tests that share one server, and never crash it.
    ///
    /// Each drops its database, which waits for a checkpoint of all the others' writes. So this
    /// server does not wait for the disk. In a debug build, SCRAM would take a fifth of their time.
    pub fn start_for_tests() -> Self {
        let settings = ["fsync=off", "full_page_writes=off"];
        Self::create(programs(), password(), "--auth=md5").boot_with(&settings)
    }

    fn boot_with(mut self, settings: &[&str]) -> Self {
        self.settings
            .extend(settings.iter().map(|setting| setting.to_string()));
        self.boot();
        self
    }

    /// One whose clock [`shift_clock`](Self::shift_clock) moves. `None` without libfaketime.
    pub fn start_with_shiftable_clock() -> Option<Self> {
        is_installed("faketime").then_some(())?;
        let library = output(Command::new("faketime").args(["-f", "+0", "printenv", "LD_PRELOAD"]));
        let mut server = Self::create(programs(), password(), SCRAM);
        server.faketime = Some(library.trim().into());
        server.shift_clock(0);
        server.boot();
        Some(server)
    }

    /// Sets its clock this far from the true time.
    pub fn shift_clock(&self, seconds: i64) {
        // Renamed into place, so that the server never reads half a file.
        let next = self.folder.write("clock.next", format!("{seconds:+}\n"));
        fs::rename(next, self.folder.path().join("clock")).expect("to set the clock");
    }

    /// Accepts only TLS connections that show a client certificate.
    pub fn start_with_tls(certificates: &Certificates) -> Self {
        let mut server = Self::create(programs(), password(), SCRAM);
        for (setting, name) in [
            ("ssl_ca_file", "ca.pem"),
            ("ssl_cert_file", "server.pem"),
            ("ssl_key_file", "server.key"),
        ] {
            let copy = server.folder.write(
                name,
                fs::read(certificates.path(name)).expect("a certificate"),
            );
            fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).expect("to own the copy");
            hand_over(&copy);
            server
                .settings
                .push(format!("{setting}={}", copy.display()));
        }
        server.settings.push("ssl=on".into());
        let rules = "hostssl all all all scram-sha-256 clientcert=verify-ca\nhost postgres all all \
             scram-sha-256\n";
        fs::write(server.data().join("pg_hba.conf"), rules).expect("to write pg_hba.conf");
        server.boot();
        server
    }

    fn create(programs: PathBuf, password: String, auth: &str) -> Self {
        let server = Self {
            process: None,
            port: free_port(),
            password,
            programs,
            settings: Vec::new(),
            faketime: None,
            folder: Folder::create(),
        };
        let file = server.folder.write("password", &server.password);
        hand_over(&file);
        let options = [
            "--username=postgres",
            auth,
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ];
        // Checksums are the default from PostgreSQL 18 on, and pg_upgrade needs both sides to
        // agree.
        output(
            server
                .command("initdb")
                .args(options)
                .args(["--data-checksums", "--pwfile"])
                .arg(file)
                .arg(server.data()),
        );
        server
    }

    /// A standby that follows this server.
    pub fn standby(&self, port: u16) -> Self {
        let mut standby = Self {
            process: None,
            port,
            password: self.password.clone(),
            programs: self.programs.clone(),
            settings: Vec::new(),
            faketime: None,
            folder: Folder::create(),
        };
        let options = [
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
            "--dbname",
            &self.url(),
            "--pgdata",
        ];
        output(
            standby
                .command("pg_basebackup")
                .args(options)
                .arg(standby.data()),
        );
        standby.boot();
        standby
    }

    /// Stops this server, and moves its data to a new one with `pg_upgrade`. That has the same
    /// version, unless `OUTBOX_DEV_NEWER_POSTGRES_BIN` names the programs of another.
    pub fn upgrade(&mut self) -> Self {
        output(
            self.command("pg_ctl")
                .args(["stop", "--no-wait", "--mode=fast", "--pgdata"])
                .arg(self.data()),
        );
        self.process.take().map(|mut process| process.wait());
        let programs = std::env::var_os("OUTBOX_DEV_NEWER_POSTGRES_BIN")
            .map_or(self.programs.clone(), PathBuf::from);
        let mut new = Self::create(programs, self.password.clone(), SCRAM);
        let mut upgrade = new.command("pg_upgrade");
        upgrade
            .arg("--old-bindir")
            .arg(&self.programs)
            .arg("--old-datadir")
            .arg(self.data());
        upgrade
            .arg("--new-bindir")
            .arg(&new.programs)
            .arg("--new-datadir")
            .arg(new.data());
        output(
            upgrade
                .args(["--username=postgres", "--no-sync"])
                .env("PGPASSWORD", &self.password),
        );
        new.boot();
        new
    }

    pub fn promote(&self) {
        output(
            self.command("pg_ctl")
                .args(["promote", "--wait", "--pgdata"])
                .arg(self.data()),
        );
    }

    /// Stops it with no checkpoint, as a crash would.
    pub fn crash(&mut self) {
        self.process = None;
    }

    pub fn boot(&mut self) {
        let fixed = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "max_connections=400",
            &format!("port={}", self.port),
        ];
        let mut command = self.command("postgres");
        command.arg("-D").arg(self.data());
        for setting in fixed
            .into_iter()
            .chain(self.settings.iter().map(String::as_str))
        {
            command.args(["-c", setting]);
        }
        if let Some(library) = &self.faketime {
            command
                .env("LD_PRELOAD", library)
                .env("FAKETIME_TIMESTAMP_FILE", self.folder.path().join("clock"))
                .envs([
                    ("FAKETIME_NO_CACHE", "1"),
                    ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
                ]);
        }
        let mut process = Process::spawn_ending_with(&mut command, Signal::SIGQUIT);
        wait_until("PostgreSQL to start", || {
            assert!(process.exit_status().is_none(), "PostgreSQL did not start");
            PgConnection::establish(&format!("{}?sslmode=disable", self.url())).is_ok()
        });
        self.process = Some(process);
    }

    pub fn url(&self) -> String {
        format!(
            "postgres://postgres:{}@127.0.0.1:{}/postgres",
            self.password, self.port
        )
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn command(&self, name: &str) -> Command {
        unprivileged(Command::new(self.programs.join(name)), &self.folder)
    }
}

/// PgBouncer in transaction mode in front of this database, and the URL that goes through it.
/// `None` if it is not installed.
pub fn pgbouncer(database_url: &str) -> Option<((Process, Folder), String)> {
    is_installed("pgbouncer").then_some(())?;
    let (mut url, folder, port) = (
        url::Url::parse(database_url).ok()?,
        Folder::create(),
        free_port(),
    );
    let users = folder.write(
        "users",
        format!("\"{}\" \"{}\"\n", url.username(), url.password()?),
    );
    let settings = format!(
        "[databases]\n* = host={} port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = \
         {port}\nunix_socket_dir =\n\
         pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\nauth_type = \
         plain\nauth_file = {}\n",
        url.host_str()?,
        url.port().unwrap_or(5432),
        users.display()
    );
    let settings = folder.write("pgbouncer.ini", settings);
    [&users, &settings]
        .into_iter()
        .for_each(|path| hand_over(path));
    let process = Process::spawn(unprivileged(Command::new("pgbouncer"), &folder).arg(settings));
    url.set_host(Some("127.0.0.1")).ok()?;
    url.set_port(Some(port)).ok()?;
    wait_until("PgBouncer to start", || {
        PgConnection::establish(url.as_str()).is_ok()
    });
    Some(((process, folder), url.into()))
}
