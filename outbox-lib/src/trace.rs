//! Carries W3C trace context in messages' headers, with the feature `opentelemetry`.

use outbox_core::inbox::Claimed;
use serde_json::{Map, Value};
use tracing::Span;

/// The span that a handler runs in.
pub fn handling(job: &Claimed) -> Span {
    let span = tracing::info_span!(
        "handle",
        name = job.name,
        id = job.message_id,
        otel.kind = "consumer"
    );
    #[cfg(feature = "opentelemetry")]
    w3c::continue_from(&span, job);
    span
}

/// The headers that continue the current span's trace.
pub fn current() -> Map<String, Value> {
    #[cfg(feature = "opentelemetry")]
    return w3c::current();
    #[cfg(not(feature = "opentelemetry"))]
    Map::new()
}

#[cfg(feature = "opentelemetry")]
mod w3c {
    use std::collections::HashMap;

    use opentelemetry::propagation::TextMapPropagator;
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::{Claimed, Map, Span, Value};

    pub fn current() -> Map<String, Value> {
        let mut headers = HashMap::<String, String>::new();
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
        headers
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name, value.into()))
            .collect()
    }

    pub fn continue_from(span: &Span, job: &Claimed) {
        let header = |name: &str| {
            Some((
                name.to_owned(),
                job.headers.as_ref()?.get(name)?.as_str()?.to_owned(),
            ))
        };
        let headers: HashMap<_, _> = ["traceparent", "tracestate"]
            .into_iter()
            .filter_map(header)
            .collect();
        // It fails if the program has no OpenTelemetry layer, and then there is nothing to
        // continue.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
}
