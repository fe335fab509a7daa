//! `outbox-relay console`: pages rendered on the server, with no script and nothing from elsewhere.

mod dead;
mod guard;
mod layout;
mod overview;
mod sagas;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    response::{IntoResponse, Redirect, Response},
    routing::{get, post},
};
use clap::builder::BoolishValueParser;
use diesel::PgConnection;
use outbox_core::Error;
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{
    database::{Address, Database, schema},
    settings::secret,
};

/// How many things one click acts on, so that the page answers soon.
const PER_CLICK: i64 = 10_000;
const PAGE: i64 = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Any address but a loopback one needs a password
    #[arg(
        long,
        env = "OUTBOX_CONSOLE_LISTEN",
        default_value = "127.0.0.1:9188",
        value_name = "ADDRESS"
    )]
    listen: String,
    /// Show everything, and change nothing
    #[arg(long, env = "OUTBOX_CONSOLE_READ_ONLY", value_parser = BoolishValueParser::new())]
    read_only: bool,
    /// Asked for by the browser, with any user name, which goes in the audit log
    #[arg(long, env = "OUTBOX_CONSOLE_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// A file that holds OUTBOX_CONSOLE_PASSWORD
    #[arg(long, env = "OUTBOX_CONSOLE_PASSWORD_FILE", value_name = "PATH")]
    password_file: Option<PathBuf>,
    /// Host names that the console is reached by, with commas between them
    #[arg(
        long,
        env = "OUTBOX_CONSOLE_HOSTS",
        value_delimiter = ',',
        value_name = "NAMES"
    )]
    hosts: Vec<String>,
}

struct Console {
    address: Address,
    /// Bounds the connections that the console opens.
    turns: Semaphore,
    read_only: bool,
    password: Option<String>,
    hosts: Vec<String>,
    service: String,
}

type Shared = axum::extract::State<Arc<Console>>;

pub async fn run(
    address: Address,
    service: String,
    args: &Args,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let password = secret(
        "OUTBOX_CONSOLE_PASSWORD",
        &args.password,
        &args.password_file,
    )?;
    let listener = TcpListener::bind(&args.listen).await.with_context(|| {
        format!(
            "cannot listen on {:?}: write it as host:port, with a free port",
            args.listen
        )
    })?;
    let listening = listener.local_addr()?;
    ensure!(
        listening.ip().is_loopback() || password.is_some(),
        "the console shows payloads and moves sagas, so {listening} needs a password: \
         set OUTBOX_CONSOLE_PASSWORD, or listen on 127.0.0.1"
    );
    let hosts = args
        .hosts
        .iter()
        .map(|host| host.trim().to_lowercase())
        .collect();
    let console = Arc::new(Console {
        address,
        turns: Semaphore::new(4),
        read_only: args.read_only,
        password,
        hosts,
        service,
    });
    let routes = Router::new()
        .route("/", get(overview::page))
        .route("/search", get(overview::search))
        .route("/audit", get(overview::audit))
        .route("/dead", get(dead::list).post(dead::act_on_many))
        .route("/dead/{id}", get(dead::page).post(dead::act))
        .route("/sagas", get(sagas::list))
        .route("/sagas/retry", post(sagas::retry_many))
        .route("/sagas/{id}", get(sagas::page).post(sagas::act))
        .route(
            "/style.css",
            get(([(CONTENT_TYPE, "text/css")], include_str!("style.css"))),
        )
        .layer(middleware::from_fn_with_state(
            console.clone(),
            guard::guard,
        ))
        .with_state(console);
    tracing::info!("the console is at http://{listening}");
    Ok(axum::serve(listener, routes)
        .with_graceful_shutdown(shutdown)
        .await?)
}

impl Console {
    /// A connection for each page, so that an outage or a slow action leaves nothing behind.
    async fn ask<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut PgConnection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Problem> {
        let _turn = self.turns.acquire().await;
        let database = Database::with_deadline(&self.address, std::time::Duration::from_secs(120));
        // A newer release may have migrated the schema since the console started.
        let body = |conn: &mut PgConnection, _| {
            crate::admin::status::or_name_the_lock(conn, schema::too_new)?
                .map_or_else(|| body(conn), Err)
        };
        database.call_as_it_is(body).await.map_err(|error| {
            let status = if matches!(
                error.downcast_ref(),
                Some(Error::Invalid(_) | Error::NotAllowed { .. })
            ) {
                StatusCode::UNPROCESSABLE_ENTITY
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            };
            Problem(status, format!("{error:#}"))
        })
    }
}

struct Problem(StatusCode, String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, layout::problem(&self.1)).into_response()
    }
}

/// A link with a query, leaving out what is empty.
fn link(path: &str, query: &[(&str, &str)]) -> String {
    let pairs = query.iter().filter(|(_, value)| !value.is_empty());
    format!(
        "{path}?{}",
        url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs)
            .finish()
    )
}

/// Back to the overview, which says how many things were done.
fn done(count: usize) -> Redirect {
    Redirect::to(&format!("/?done={count}"))
}
