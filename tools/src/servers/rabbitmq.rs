use std::{
    env, fs,
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{certificates::Certificates, folder_named_by, password};
use crate::{
    http,
    process::{Folder, Process, Signal, free_port, in_own_session, output},
    wait_until, wait_up_to,
};

/// What the nodes of one cluster share. Erlang's name server is private too.
struct Cluster {
    epmd_port: u16,
    password: String,
    cookie: String,
    _epmd: Process,
}

pub struct RabbitMq {
    process: Option<Process>,
    pub port: u16,
    management_port: u16,
    distribution_port: u16,
    cluster: Arc<Cluster>,
    folder: Folder,
}

fn search_path() -> std::ffi::OsString {
    let bin = folder_named_by("OUTBOX_DEV_RABBITMQ_BIN");
    let erlang = bin.join("../../erlang/bin");
    let path = env::var_os("PATH").unwrap_or_default();
    env::join_paths([bin, erlang].into_iter().chain(env::split_paths(&path))).expect("a PATH")
}

impl Cluster {
    fn start() -> Arc<Self> {
        let epmd_port = free_port();
        let epmd = Process::spawn(Command::new("epmd").env("PATH", search_path()).args([
            "-address",
            "127.0.0.1",
            "-port",
            &epmd_port.to_string(),
        ]));
        wait_until("epmd to start", || {
            TcpStream::connect(("127.0.0.1", epmd_port)).is_ok()
        });
        Arc::new(Self {
            epmd_port,
            password: password(),
            cookie: password(),
            _epmd: epmd,
        })
    }
}

impl RabbitMq {
    pub fn start() -> Self {
        Self::node(Cluster::start(), "")
    }

    /// With these lines in its `rabbitmq.conf`.
    pub fn start_with(settings: &str) -> Self {
        Self::node(Cluster::start(), settings)
    }

    /// Also listens with TLS on `port`, where it demands a client certificate.
    pub fn start_with_tls(certificates: &Certificates, port: u16) -> Self {
        let [ca, cert, key] =
            ["ca.pem", "server.pem", "server.key"].map(|name| certificates.path(name));
        let settings = format!(
            "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = \
             {ca}\nssl_options.certfile = {cert}\n\
             ssl_options.keyfile = {key}\nssl_options.verify = \
             verify_peer\nssl_options.fail_if_no_peer_cert = true\n"
        );
        Self::node(Cluster::start(), &settings)
    }

    pub fn start_cluster(size: usize) -> Vec<Self> {
        let cluster = Cluster::start();
        let mut nodes = thread::scope(|scope| {
            let starting =
                Vec::from_iter((0..size).map(|_| scope.spawn(|| Self::node(cluster.clone(), ""))));
            Vec::from_iter(
                starting
                    .into_iter()
                    .map(|node| node.join().expect("a node")),
            )
        });
        let first = nodes[0].name();
        for node in &mut nodes[1..] {
            // Joining resets the node. A `reset` before it would break the metadata store of 4.2.
            // A node that is killed before its first clean stop can forget that it has joined.
            for command in [
                &["stop_app"][..],
                &["join_cluster", &first],
                &["start_app"],
                &["shutdown"],
            ] {
                node.control(command);
            }
            node.crash();
            node.boot();
        }
        if size > 1 {
            for node in &nodes {
                node.control(&["await_online_nodes", &size.to_string(), "--timeout", "60"]);
            }
        }
        nodes
    }

    fn node(cluster: Arc<Cluster>, more_settings: &str) -> Self {
        let [port, management_port, distribution_port] = [(); 3].map(|()| free_port());
        let mut node = Self {
            process: None,
            port,
            management_port,
            distribution_port,
            cluster,
            folder: Folder::create(),
        };
        let settings = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\nmanagement.tcp.ip = \
             127.0.0.1\nmanagement.tcp.port = {management_port}\n\
             management_agent.disable_metrics_collector = true\ndefault_user = dev\ndefault_pass \
             = {}\n{more_settings}",
            node.cluster.password
        );
        node.folder.write("rabbitmq.conf", settings);
        node.folder.write("plugins", "[rabbitmq_management].");
        let cookie = node.folder.write(".erlang.cookie", &node.cluster.cookie);
        fs::set_permissions(cookie, std::os::unix::fs::PermissionsExt::from_mode(0o600))
            .expect("to own the cookie");
        node.boot();
        node
    }

    pub fn crash(&mut self) {
        self.process = None;
    }

    pub fn boot(&mut self) {
        let mut process = Process::spawn(&mut self.command("rabbitmq-server"));
        let (mut since, mut tries) = (Instant::now(), 1);
        wait_up_to(Duration::from_secs(450), "RabbitMQ to start", || {
            // Nodes of a crashed cluster that boot at the same moment can hang, or give up.
            // On a busy machine a boot may only be slow, so each try gets longer.
            if since.elapsed() > Duration::from_secs(75) * tries || process.exit_status().is_some()
            {
                assert!(tries < 4, "RabbitMQ did not start");
                tries += 1;
                process.signal(Signal::SIGKILL);
                process.wait();
                (process, since) = (
                    Process::spawn(&mut self.command("rabbitmq-server")),
                    Instant::now(),
                );
            }
            TcpStream::connect(("127.0.0.1", self.port)).ok()?;
            http::request("GET", &format!("{}/api/whoami", self.management_url()), "")
                .ok()
                .filter(|(status, _)| *status == 200)
        });
        self.process = Some(process);
    }

    /// Runs `rabbitmqctl`.
    pub fn control(&self, arguments: &[&str]) -> String {
        let port = free_port().to_string();
        output(
            self.command("rabbitmqctl")
                .env("RABBITMQ_CTL_DIST_PORT_MIN", &port)
                .env("RABBITMQ_CTL_DIST_PORT_MAX", &port)
                .args(arguments),
        )
    }

    /// Makes a quorum queue answer nothing, as one with no majority does, or answer again.
    pub fn set_queue_frozen(&self, virtual_host: &str, queue: &str, is_frozen: bool) {
        let action = if is_frozen { "suspend" } else { "resume" };
        self.control(&["eval", &format!("sys:{action}('{virtual_host}_{queue}').")]);
    }

    pub fn set_memory_alarm(&self, on: bool) {
        self.control(&[
            "set_vm_memory_high_watermark",
            if on { "0.0000001" } else { "0.4" },
        ]);
    }

    pub fn url(&self) -> String {
        format!(
            "amqp://dev:{}@127.0.0.1:{}",
            self.cluster.password, self.port
        )
    }

    pub fn management_url(&self) -> String {
        format!(
            "http://dev:{}@127.0.0.1:{}",
            self.cluster.password, self.management_port
        )
    }

    pub fn pid(&self) -> Option<u32> {
        fs::read_to_string(self.file("pid"))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    pub fn name(&self) -> String {
        format!("outbox-dev-{}@localhost", self.port)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Every path is set, so that nothing of a system-wide installation is read or written.
    fn command(&self, program: &str) -> Command {
        let mut command = in_own_session(folder_named_by("OUTBOX_DEV_RABBITMQ_BIN").join(program));
        let files = [
            ("CONF_ENV_FILE", "env.conf"),
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("CONFIG_FILES", "conf.d"),
            ("ADVANCED_CONFIG_FILE", "advanced.config"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "log"),
            ("PID_FILE", "pid"),
        ];
        let loopback = "-kernel inet_dist_use_interface {127,0,0,1}";
        command
            .current_dir(self.folder.path())
            .envs(files.map(|(name, file)| (format!("RABBITMQ_{name}"), self.file(file))))
            .env("HOME", self.folder.path())
            .env("PATH", search_path())
            .env("ERL_EPMD_PORT", self.cluster.epmd_port.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("RABBITMQ_NODENAME", self.name())
            .env("RABBITMQ_DIST_PORT", self.distribution_port.to_string())
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", loopback)
            .env("RABBITMQ_CTL_ERL_ARGS", loopback);
        command
    }
}
