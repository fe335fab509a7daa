//! What the results of a checked read and of a versioned write mean, on every driver.

use outbox_core::locks::Holder;

use crate::Error;

/// The row, unless another saga holds its lock. `holder` is JSON.
pub fn unless_locked<Row>(row: Row, holder: Option<String>) -> Result<Row, Error> {
    let Some(holder) = holder else { return Ok(row) };
    let Holder {
        resource,
        saga_name,
        saga_id,
    } = serde_json::from_str(&holder).map_err(outbox_core::Error::decode("a lock"))?;
    Err(Error::Locked {
        resource,
        saga: saga_name,
        saga_id,
    }
    .noted())
}

/// The one row that matched, if any did.
pub fn only<T>(mut matched: Vec<T>) -> Result<Option<T>, Error> {
    if matched.len() > 1 {
        return Err(several_rows());
    }
    Ok(matched.pop())
}

pub fn several_rows() -> Error {
    Error::Invalid(
        "the statement matched several rows: roll back, and choose one row by its key".into(),
    )
}
