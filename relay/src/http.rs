//! The relay's few HTTP requests. Their URLs may hold secrets, so no error quotes one.

use std::time::Duration;

use anyhow::{Result, anyhow};
use ureq::{Agent, Body, http::Response, tls};

pub fn get(url: &str) -> Result<(u16, String)> {
    finish(agent().get(url).call())
}

/// For the relay's own probe, which a proxy in the environment could not reach.
pub fn get_directly(url: &str) -> Result<(u16, String)> {
    finish(agent().get(url).config().proxy(None).build().call())
}

pub fn post_json(url: &str, body: &str) -> Result<(u16, String)> {
    finish(
        agent()
            .post(url)
            .content_type("application/json")
            .send(body),
    )
}

fn agent() -> Agent {
    let tls = tls::TlsConfig::builder()
        .root_certs(tls::RootCerts::PlatformVerifier)
        .build();
    Agent::config_builder()
        .timeout_global(Some(Duration::from_secs(10)))
        .max_redirects(0)
        .http_status_as_error(false)
        .tls_config(tls)
        .build()
        .into()
}

fn finish(response: Result<Response<Body>, ureq::Error>) -> Result<(u16, String)> {
    let mut response = response.map_err(|error| match error {
        ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_) => {
            anyhow!("the URL cannot be used")
        }
        error => anyhow!(error.to_string()),
    })?;
    Ok((
        response.status().as_u16(),
        response.body_mut().read_to_string().unwrap_or_default(),
    ))
}
