//! A small HTTP client, and a webhook that records what it gets.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

/// The status and the body.
pub fn request(method: &str, url: &str, body: &str) -> Result<(u16, String), ureq::Error> {
    request_with(method, url, &[("content-type", "application/json")], body)
}

pub fn request_with(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<(u16, String), ureq::Error> {
    let config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .timeout_global(Some(Duration::from_secs(60)));
    let request = headers.iter().fold(
        ureq::http::Request::builder().method(method).uri(url),
        |request, (name, value)| request.header(*name, *value),
    );
    let mut response = ureq::Agent::from(config.build()).run(request.body(body)?)?;
    Ok((
        response.status().as_u16(),
        response.body_mut().read_to_string()?,
    ))
}

pub struct Webhook {
    pub url: String,
    posts: Arc<Mutex<Vec<(Instant, Value)>>>,
    failing: Arc<AtomicBool>,
}

impl Webhook {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let webhook = Self {
            url: format!("http://{}/hook", listener.local_addr().expect("an address")),
            posts: Arc::default(),
            failing: Arc::default(),
        };
        let (posts, failing) = (webhook.posts.clone(), webhook.failing.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let head = Vec::from_iter(
                    reader
                        .by_ref()
                        .lines()
                        .map_while(Result::ok)
                        .take_while(|line| !line.is_empty()),
                );
                let length = head.iter().find_map(|line| {
                    line.to_lowercase()
                        .strip_prefix("content-length: ")?
                        .parse()
                        .ok()
                });
                let body = serde_json::from_reader(reader.take(length.unwrap_or(0)));
                let status = if failing.load(Ordering::SeqCst) {
                    "500 Oops"
                } else {
                    "200 OK"
                };
                if let (Ok(body), "200 OK") = (body, status) {
                    posts
                        .lock()
                        .expect("the posts")
                        .push((Instant::now(), body));
                }
                drop(write!(
                    &stream,
                    "HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
                ));
            }
        });
        webhook
    }

    pub fn set_failing(&self, failing: bool) {
        self.failing.store(failing, Ordering::SeqCst);
    }

    pub fn posts(&self) -> Vec<Value> {
        let posts = self.posts.lock().expect("the posts");
        posts.iter().map(|(_, body)| body.clone()).collect()
    }

    /// When each post came.
    pub fn times(&self) -> Vec<Instant> {
        let posts = self.posts.lock().expect("the posts");
        posts.iter().map(|(time, _)| *time).collect()
    }

    /// Waits for a post whose `text` has these words, and returns that text.
    #[track_caller]
    pub fn wait_for(&self, words: &str) -> String {
        crate::wait_for(&format!("an alert with {words:?}"), || {
            self.posts()
                .iter()
                .filter_map(|post| post["text"].as_str())
                .find(|text| text.contains(words))
                .map(Into::into)
        })
    }
}
