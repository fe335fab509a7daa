//! Child processes and scratch folders that go away with this program, also on Ctrl-C.

use std::{
    env, fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Mutex, MutexGuard, Once, PoisonError},
    thread,
    time::{Duration, Instant},
};

pub use nix::sys::signal::Signal;
use nix::{
    sys::{signal::killpg, wait},
    unistd::Pid,
};

use crate::{wait_for, wait_until};

struct Leftovers {
    groups: Vec<(Pid, Signal)>,
    folders: Vec<PathBuf>,
    ports: Vec<u16>,
}

fn leftovers() -> MutexGuard<'static, Leftovers> {
    static LEFTOVERS: Mutex<Leftovers> = Mutex::new(Leftovers {
        groups: Vec::new(),
        folders: Vec::new(),
        ports: Vec::new(),
    });
    static ON_INTERRUPT: Once = Once::new();
    ON_INTERRUPT
        .call_once(|| ctrlc::set_handler(|| clean_up_and_exit(130)).expect("a signal handler"));
    LEFTOVERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn clean_up_and_exit(code: i32) -> ! {
    // Other threads are about to find their servers gone. They can start nothing new.
    std::panic::set_hook(Box::new(|_| {
        loop {
            thread::park()
        }
    }));
    let leftovers = leftovers();
    for (group, signal) in leftovers.groups.iter().rev() {
        end_group(*group, *signal, || {
            _ = wait::waitpid(*group, Some(wait::WaitPidFlag::WNOHANG))
        });
    }
    leftovers
        .folders
        .iter()
        .for_each(|folder| drop(fs::remove_dir_all(folder)));
    std::process::exit(code)
}

fn end_group(group: Pid, signal: Signal, mut reap: impl FnMut()) {
    let _ = (killpg(group, signal), killpg(group, Signal::SIGCONT));
    let start = Instant::now();
    let patience = Duration::from_millis(if signal == Signal::SIGKILL { 200 } else { 5000 });
    while killpg(group, None).is_ok() && start.elapsed() < patience {
        reap();
        thread::sleep(Duration::from_millis(2));
    }
    let _ = killpg(group, Signal::SIGKILL);
}

/// A folder under the system's temporary one.
pub struct Folder(PathBuf);

impl Folder {
    pub fn create() -> Self {
        let path = tempfile::Builder::new()
            .prefix("outbox-dev-")
            .tempdir()
            .expect("a temporary folder")
            .keep();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).expect("to own the folder");
        leftovers().folders.push(path.clone());
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.join(name);
        fs::write(&path, text).expect("to write a scratch file");
        path
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        leftovers().folders.retain(|folder| *folder != self.0);
        drop(fs::remove_dir_all(&self.0));
    }
}

/// A free loopback port, below those that outgoing connections take.
pub fn free_port() -> u16 {
    let mut leftovers = leftovers();
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000));
    let port = ports
        .find(|port| {
            !leftovers.ports.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok()
        })
        .expect("a port");
    leftovers.ports.push(port);
    port
}

/// Where Cargo has put the workspace's programs, such as `target/debug`. A test is somewhere below
/// it.
pub fn build_folder() -> PathBuf {
    let exe = env::current_exe().expect("this program's path");
    let folder = exe
        .ancestors()
        .find(|folder| folder.join("outbox-relay").is_file());
    folder
        .expect("outbox-relay has not been built: use ./dev")
        .into()
}

/// A program of this workspace, from the same build as this one.
pub fn program(name: &str) -> Command {
    let path = build_folder().join(name);
    assert!(path.is_file(), "{name} has not been built: use ./dev");
    let mut command = Command::new(path);
    // Away from any .env file of the checkout's owner, and from the variable that `sqlx::test`
    // reads.
    command.current_dir("/").env_remove("DATABASE_URL");
    command
}

/// Whether an optional tool is there. A test that needs it is skipped without it, except in CI.
pub fn is_installed(tool: &str) -> bool {
    let found = Command::new(tool).arg("--version").output().is_ok();
    assert!(
        found || env::var_os("CI").is_none(),
        "{tool} is not installed"
    );
    if !found {
        // Past the test runner, which hides what passing tests print.
        drop(std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipping a test: {tool} is not installed\n").as_bytes(),
        ));
    }
    found
}

/// Runs a command to its end, and returns what it printed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    match try_output(command) {
        Ok(printed) => printed,
        Err(problem) => panic!("{problem}"),
    }
}

pub fn try_output(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().to_owned();
    let output = command.stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot run {program:?}: {error}"))?;
    let (out, err) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    if !output.status.success() {
        return Err(format!("{program:?} failed:\n{out}{err}"));
    }
    Ok(out.into())
}

const SETSID: &str = "/usr/bin/setsid";

/// A command for [`Process`] whose program gets a session of its own, where that is possible.
///
/// Linux shares the CPU equally between sessions, and each PostgreSQL backend has one. A server in
/// the session of all the tests would need minutes to start.
pub fn in_own_session(program: PathBuf) -> Command {
    if !Path::new(SETSID).exists() {
        return Command::new(program);
    }
    let mut command = Command::new(SETSID);
    command.arg(program);
    command
}

/// A running child, in a process group of its own. Dropping it ends it.
pub struct Process {
    child: Child,
    end_with: Signal,
    folder: Folder,
}

impl Process {
    /// Keeps the child's output for [`log`](Self::log).
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_ending_with(command, Signal::SIGKILL)
    }

    pub fn spawn_ending_with(command: &mut Command, end_with: Signal) -> Self {
        let folder = Folder::create();
        let log = fs::File::create(folder.path().join("log")).expect("a log file");
        command
            .stdout(log.try_clone().expect("a log file"))
            .stderr(log);
        Self::start(command, end_with, folder)
    }

    /// Lets the child print to this program's terminal.
    pub fn spawn_aloud(command: &mut Command) -> Self {
        Self::start(command, Signal::SIGTERM, Folder::create())
    }

    fn start(command: &mut Command, end_with: Signal, folder: Folder) -> Self {
        let mut leftovers = leftovers();
        // `setsid` makes its own group. As the leader of one, it would fork.
        if command.get_program() != SETSID {
            command.process_group(0);
        }
        let child = command.stdin(Stdio::null()).spawn();
        let child = child
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        leftovers
            .groups
            .push((Pid::from_raw(child.id() as i32), end_with));
        Self {
            child,
            end_with,
            folder,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        let _ = killpg(self.group(), signal);
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap_or_default())
            .into()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("a log line with {text:?}"), || {
            self.log().contains(text)
        });
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().expect("a child to wait for")
    }

    /// Sends SIGTERM, and waits for the exit.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        wait_for("the process to exit", || self.exit_status())
    }

    /// The most memory that it has had, in MiB. Linux only.
    pub fn peak_memory(&self) -> Option<f64> {
        peak_memory_of(self.id())
    }
}

/// The same for any process.
pub fn peak_memory_of(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status.split("VmHWM:").nth(1)?.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? / 1024.0)
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let is_trouble = |line: &&str| {
                ["error", "warn", "fail", "panic", "context"]
                    .iter()
                    .any(|word| line.to_lowercase().contains(word))
            };
            let lines = Vec::from_iter(log.lines().filter(is_trouble));
            lines[lines.len().saturating_sub(6)..]
                .iter()
                .for_each(|line| eprintln!("[{}] {line}", self.id()));
        }
        let group = self.group();
        end_group(group, self.end_with, || drop(self.child.try_wait()));
        drop(self.child.wait());
        leftovers().groups.retain(|(other, _)| *other != group);
    }
}
