//! Keeps other sites, and people with no password, away from the console.

use std::net::IpAddr;

use axum::{
    extract::Request,
    http::{HeaderName, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::{Console, Problem, Shared};

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; \
         frame-ancestors 'none'; base-uri 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Who is asking, for the audit log.
#[derive(Clone)]
pub struct Visitor(pub String);

pub async fn guard(console: Shared, mut request: Request, next: Next) -> Response {
    let mut response = match admit(&console, &request) {
        Ok(visitor) => {
            request.extensions_mut().insert(visitor);
            next.run(request).await
        }
        Err(problem @ Problem(StatusCode::UNAUTHORIZED, _)) => (
            [(
                header::WWW_AUTHENTICATE,
                "Basic realm=\"outbox\", charset=\"UTF-8\"",
            )],
            problem,
        )
            .into_response(),
        Err(problem) => problem.into_response(),
    };
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn admit(console: &Console, request: &Request) -> Result<Visitor, Problem> {
    let header = |name| {
        request
            .headers()
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let forbidden = |why: &str| Problem(StatusCode::FORBIDDEN, why.into());
    let host = header(header::HOST).unwrap_or_default();
    if !host
        .parse()
        .is_ok_and(|authority| is_ours(console, &authority))
    {
        return Err(forbidden(
            "The console does not answer to this host name. To allow it, set OUTBOX_CONSOLE_HOSTS.",
        ));
    }
    let visitor = match &console.password {
        None => "console".into(),
        Some(password) => {
            let login = header(header::AUTHORIZATION).and_then(|value| {
                String::from_utf8(BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok()?).ok()
            });
            // Comparing digests tells nothing by its timing.
            match login.as_deref().and_then(|login| login.split_once(':')) {
                Some((user, given)) if Sha256::digest(given) == Sha256::digest(password) => {
                    format!("{user} (console)")
                }
                _ => {
                    return Err(Problem(
                        StatusCode::UNAUTHORIZED,
                        "The console needs its password.".into(),
                    ));
                }
            }
        }
    };
    if request.method() != Method::GET && request.method() != Method::HEAD {
        if header(header::ORIGIN)
            .and_then(|origin| origin.split_once("://"))
            .is_none_or(|(_, origin)| origin != host)
        {
            return Err(forbidden(
                "This request did not come from one of the console's own pages.",
            ));
        } else if console.read_only {
            return Err(forbidden("This console is read-only."));
        }
    }
    Ok(Visitor(visitor))
}

/// Another site can point its own name at this address, so only known names are answered.
fn is_ours(console: &Console, authority: &Authority) -> bool {
    let host = authority.host().to_lowercase();
    let is_address = |address: IpAddr| address.is_loopback() || console.password.is_some();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(is_address)
        || console.hosts.contains(&host)
}
