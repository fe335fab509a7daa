//! Headless Chromium, through WebDriver.

use std::{fs, path::Path, process::Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    http,
    process::{Folder, Process, free_port, is_installed},
    wait_for,
};

pub struct Browser {
    session: String,
    _driver: Process,
    _profile: Folder,
}

impl Browser {
    /// `None` if ChromeDriver is not installed.
    pub fn start() -> Option<Self> {
        is_installed("chromedriver").then_some(())?;
        let (port, profile) = (free_port(), Folder::create());
        let driver = Process::spawn(Command::new("chromedriver").arg(format!("--port={port}")));
        let mut flags = [
            "headless",
            "disable-gpu",
            "disable-quic",
            "no-first-run",
            "disable-background-networking",
            "disable-component-update",
            "disable-sync",
            "hide-scrollbars",
        ]
        .map(|flag| format!("--{flag}"))
        .to_vec();
        flags.extend([
            format!("--user-data-dir={}", profile.path().display()),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into(),
        ]);
        // Chromium's sandbox does not start as root.
        flags.extend(
            nix::unistd::Uid::effective()
                .is_root()
                .then(|| "--no-sandbox".into()),
        );
        let wanted = json!({
            "capabilities": {
                "alwaysMatch": {
                    "timeouts": {"implicit": 30_000},
                    "goog:chromeOptions": {"args": flags},
                }
            }
        });
        let url = format!("http://127.0.0.1:{port}/session");
        let (_, answer) = wait_for("ChromeDriver", || {
            http::request("POST", &url, &wanted.to_string()).ok()
        });
        let id = serde_json::from_str::<Value>(&answer)
            .ok()
            .and_then(|answer| Some(answer["value"]["sessionId"].as_str()?.to_owned()));
        Some(Self {
            session: format!("{url}/{}", id.unwrap_or_else(|| panic!("{answer}"))),
            _driver: driver,
            _profile: profile,
        })
    }

    #[track_caller]
    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let body = if method == "GET" {
            String::new()
        } else {
            body.to_string()
        };
        let (status, answer) = http::request(method, &format!("{}/{path}", self.session), &body)
            .expect("ChromeDriver to answer");
        assert_eq!(
            status,
            200,
            "{path} {body}: {}",
            &answer[..answer.len().min(400)]
        );
        serde_json::from_str::<Value>(&answer).expect("JSON")["value"].take()
    }

    #[track_caller]
    fn find(&self, xpath: &str) -> String {
        let element = self.call("POST", "element", json!({"using": "xpath", "value": xpath}));
        format!(
            "element/{}",
            element
                .as_object()
                .and_then(|element| element.values().next()?.as_str())
                .unwrap_or_default()
        )
    }

    pub fn open(&self, url: &str) {
        self.call("POST", "url", json!({"url": url}));
    }

    /// Clicks the first link, fold or button whose text starts so.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let element = self.find(&format!(
            "(//main//*[self::a or self::summary or self::button][starts-with(normalize-space(), \
             '{text}')])[1]"
        ));
        self.call("POST", &format!("{element}/click"), json!({}));
    }

    #[track_caller]
    pub fn type_in(&self, xpath: &str, text: &str) {
        self.call(
            "POST",
            &format!("{}/value", self.find(xpath)),
            json!({"text": text}),
        );
    }

    /// Waits for the page to show this text.
    #[track_caller]
    pub fn sees(&self, text: &str) {
        self.find(&format!("//main[contains(normalize-space(), '{text}')]"));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.call(
            "POST",
            "execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    pub fn emulate(&self, width: u32, height: u32, theme: &str) {
        let devtools = |command, params| {
            self.call(
                "POST",
                "goog/cdp/execute",
                json!({"cmd": command, "params": params}),
            )
        };
        devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}),
        );
        devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": theme}]}),
        );
    }

    /// Saves it in `target/screenshots`.
    pub fn screenshot(&self, name: &str) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/screenshots");
        let png = BASE64_STANDARD
            .decode(
                self.call("GET", "screenshot", Value::Null)
                    .as_str()
                    .unwrap_or_default(),
            )
            .expect("a PNG");
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("{name}.png")), png))
            .expect("to save the screenshot");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        drop(http::request("DELETE", &self.session, ""));
    }
}
