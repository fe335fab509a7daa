//! A loopback TCP proxy that can cut, freeze or delay a link.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

struct Link {
    ends: [TcpStream; 2],
    frozen: AtomicBool,
    /// Shared by all links. The link freezes once the client has sent each of these, in order.
    trigger: Trigger,
}

type Trigger = Arc<Mutex<Vec<&'static [u8]>>>;

#[derive(Default)]
struct State {
    links: Vec<Arc<Link>>,
    target: (String, u16),
    trigger: Trigger,
    down: bool,
    closed: bool,
}

pub struct Proxy {
    /// The target's URL, through the proxy.
    pub url: String,
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(url: &str) -> Self {
        Self::with_delay(url, Duration::ZERO)
    }

    /// Holds all bytes for `delay`, in each direction.
    pub fn with_delay(url: &str, delay: Duration) -> Self {
        Self::start(url, delay, |_| {})
    }

    /// Replaces some bytes, wherever the client sends them in one piece, with as many others.
    pub fn rewriting(url: &str, from: &'static [u8], to: &'static [u8]) -> Self {
        Self::start(url, Duration::ZERO, move |chunk| {
            while let Some(at) = chunk.windows(from.len()).position(|window| window == from) {
                chunk[at..at + to.len()].copy_from_slice(to);
            }
        })
    }

    /// Counts the pieces from the client that contain `text`. With an empty one, it counts all.
    pub fn counting(url: &str, text: &'static [u8], count: &'static AtomicUsize) -> Self {
        Self::start(url, Duration::ZERO, move |chunk| {
            if (0..chunk.len()).any(|at| chunk[at..].starts_with(text)) {
                count.fetch_add(1, SeqCst);
            }
        })
    }

    fn start(url: &str, delay: Duration, edit: impl Fn(&mut [u8]) + Copy + Send + 'static) -> Self {
        let mut url = url::Url::parse(url).expect("a URL");
        let target = (
            url.host_str().expect("a host").to_owned(),
            url.port().expect("a port"),
        );
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let port = listener.local_addr().expect("an address").port();
        let _ = (url.set_host(Some("127.0.0.1")), url.set_port(Some(port)));
        let proxy = Self {
            url: url.into(),
            port,
            state: Arc::new(Mutex::new(State {
                target,
                ..State::default()
            })),
        };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = state.lock().expect("the proxy's state");
                if state.closed {
                    return;
                }
                let Some(server) = (!state.down)
                    .then(|| TcpStream::connect(&state.target).ok())
                    .flatten()
                else {
                    continue;
                };
                let link = Arc::new(Link {
                    ends: [client, server],
                    frozen: AtomicBool::new(false),
                    trigger: state.trigger.clone(),
                });
                pump(link.clone(), 0, delay, edit);
                pump(link.clone(), 1, delay, |_| {});
                state.links.retain(|link| Arc::strong_count(link) > 1);
                state.links.push(link);
            }
        });
        proxy
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the proxy's state")
    }

    /// Sends new connections to another port.
    pub fn redirect(&self, port: u16) {
        self.state().target.1 = port;
    }

    /// Closes every connection, and refuses new ones until `mend`.
    pub fn cut(&self) {
        let mut state = self.state();
        state.down = true;
        state.links.drain(..).for_each(|link| link.close());
    }

    /// The open connections go silent, with their sockets open. New ones work.
    pub fn freeze(&self) {
        self.state()
            .links
            .iter()
            .for_each(|link| link.frozen.store(true, SeqCst));
    }

    /// Freezes the first connection that sends each of these texts in turn. The server still gets
    /// the last one.
    pub fn hold_answer_to(&self, texts: &[&'static [u8]]) {
        *self.state().trigger.lock().expect("the trigger") = texts.into();
    }

    /// Accepts connections again, and lets through whatever frozen ones held back.
    pub fn mend(&self) {
        let mut state = self.state();
        state.down = false;
        state
            .links
            .iter()
            .for_each(|link| link.frozen.store(false, SeqCst));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.state().closed = true;
        drop(TcpStream::connect(("127.0.0.1", self.port)));
    }
}

impl Link {
    fn close(&self) {
        self.ends
            .iter()
            .for_each(|end| drop(end.shutdown(Shutdown::Both)));
        self.frozen.store(false, SeqCst);
    }

    /// `seen` counts the trigger's texts that this link has sent.
    fn is_triggered(&self, chunk: &[u8], seen: &mut usize) -> bool {
        let mut texts = self.trigger.lock().expect("the trigger");
        let is_in_chunk = |text: &&[u8]| chunk.windows(text.len()).any(|part| part == *text);
        if !texts.get(*seen).is_some_and(is_in_chunk) {
            return false;
        }
        *seen += 1;
        if *seen == texts.len() {
            texts.clear();
        }
        texts.is_empty()
    }

    /// An empty chunk is the end of the stream. Returns whether the link is still open.
    fn forward(&self, to: usize, chunk: &[u8]) -> bool {
        while self.frozen.load(SeqCst) {
            thread::sleep(Duration::from_millis(20));
        }
        let open = !chunk.is_empty() && (&self.ends[to]).write_all(chunk).is_ok();
        if !open {
            self.close();
        }
        open
    }
}

fn pump(link: Arc<Link>, from: usize, delay: Duration, edit: impl Fn(&mut [u8]) + Send + 'static) {
    drop(link.ends[from].set_nodelay(true));
    let delayed = (!delay.is_zero()).then(|| {
        let (sender, chunks) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
        let link = link.clone();
        thread::spawn(move || {
            chunks.iter().all(|(read_at, chunk)| {
                thread::sleep(delay.saturating_sub(read_at.elapsed()));
                link.forward(1 - from, &chunk)
            })
        });
        sender
    });
    thread::spawn(move || {
        let (mut buffer, mut seen) = (vec![0; 1 << 16], 0);
        loop {
            let count = (&link.ends[from]).read(&mut buffer).unwrap_or(0);
            edit(&mut buffer[..count]);
            if from == 0 && link.is_triggered(&buffer[..count], &mut seen) {
                link.frozen.store(true, SeqCst);
                drop((&link.ends[1]).write_all(&buffer[..count]));
                continue;
            }
            let open = match &delayed {
                Some(sender) => {
                    sender
                        .send((Instant::now(), buffer[..count].into()))
                        .is_ok()
                        && count > 0
                }
                None => link.forward(1 - from, &buffer[..count]),
            };
            if !open {
                return;
            }
        }
    });
}
