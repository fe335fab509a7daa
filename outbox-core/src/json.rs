//! Reading JSON that another program has written.

use serde::de::DeserializeOwned;

use crate::BoxError;

/// Some .NET frameworks, such as NServiceBus, start their JSON with this.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Decodes a payload.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, BoxError> {
    Ok(serde_json::from_slice(
        body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body),
    )?)
}
