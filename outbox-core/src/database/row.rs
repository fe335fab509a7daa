//! Statements' results. A driver decodes each column into a [`Value`], and these become Rust types.

use std::mem;

use chrono::{DateTime, Utc};

/// A `timestamptz` as PostgreSQL keeps it: microseconds from the year 2000. It can be infinite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Microseconds from 1970 to 2000.
    const EPOCH: i64 = 946_684_800_000_000;

    pub fn unix_micros(self) -> i64 {
        self.0.saturating_add(Self::EPOCH)
    }
}

impl From<DateTime<Utc>> for Timestamp {
    fn from(time: DateTime<Utc>) -> Self {
        Self(time.timestamp_micros().saturating_sub(Self::EPOCH))
    }
}

/// The SQL types that a driver must be able to read.
#[derive(Clone, Copy)]
pub enum ColumnType {
    Bool,
    Int,
    BigInt,
    Float,
    Text,
    Bytes,
    Json,
    Time,
    BigInts,
    Texts,
}

impl ColumnType {
    /// The OIDs of built-in types are the same in every database.
    pub fn from_oid(oid: u32) -> Option<Self> {
        Some(match oid {
            16 => Self::Bool,
            17 => Self::Bytes,
            // name, text and varchar
            19 | 25 | 1043 => Self::Text,
            20 => Self::BigInt,
            23 => Self::Int,
            701 => Self::Float,
            1009 => Self::Texts,
            1016 => Self::BigInts,
            1184 => Self::Time,
            3802 => Self::Json,
            _ => return None,
        })
    }
}

/// One column of one row.
pub enum Value {
    Null,
    Bool(bool),
    Int(i32),
    BigInt(i64),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    Json(serde_json::Value),
    Time(Timestamp),
    BigInts(Vec<i64>),
    Texts(Vec<String>),
    /// Of a type that [`ColumnType`] lacks, such as `void`.
    Unread,
}

/// A statement's columns are not those that its caller expects.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("a column is NULL")]
    Null,
    #[error("a column is missing, or is not a {0}")]
    Type(&'static str),
}

/// A Rust type that is read from one or more columns.
pub trait FromRow: Sized {
    const COLUMNS: usize;

    /// Takes its values from the start of `row`.
    fn from_row(row: &mut [Value]) -> Result<Self, Mismatch>;

    /// The same, and then leaves `row` at the column after its last.
    fn take(row: &mut &mut [Value]) -> Result<Self, Mismatch> {
        Self::from_row(row.split_off_mut(..Self::COLUMNS).unwrap_or_default())
    }
}

macro_rules! columns {
    ($($rust:ty => $variant:ident,)*) => { $(
        impl FromRow for $rust {
            const COLUMNS: usize = 1;

            fn from_row(row: &mut [Value]) -> Result<Self, Mismatch> {
                match row.first_mut().map(|value| mem::replace(value, Value::Null)) {
                    Some(Value::$variant(value)) => Ok(value),
                    Some(Value::Null) => Err(Mismatch::Null),
                    _ => Err(Mismatch::Type(stringify!($rust))),
                }
            }
        }
    )* };
}

columns! {
    bool => Bool,
    i32 => Int,
    i64 => BigInt,
    f64 => Float,
    String => Text,
    Vec<u8> => Bytes,
    serde_json::Value => Json,
    Timestamp => Time,
    Vec<i64> => BigInts,
    Vec<String> => Texts,
}

/// For a row that matters only by being there.
impl FromRow for () {
    const COLUMNS: usize = 0;

    fn from_row(_: &mut [Value]) -> Result<Self, Mismatch> {
        Ok(())
    }
}

impl FromRow for DateTime<Utc> {
    const COLUMNS: usize = 1;

    fn from_row(row: &mut [Value]) -> Result<Self, Mismatch> {
        Self::from_timestamp_micros(Timestamp::from_row(row)?.unix_micros())
            .ok_or(Mismatch::Type("finite time"))
    }
}

/// `None` if any column that `T` requires is NULL, as after an outer join.
impl<T: FromRow> FromRow for Option<T> {
    const COLUMNS: usize = T::COLUMNS;

    fn from_row(row: &mut [Value]) -> Result<Self, Mismatch> {
        match T::from_row(row) {
            Err(Mismatch::Null) => Ok(None),
            value => value.map(Some),
        }
    }
}

macro_rules! tuples {
    ($(($($field:ident)+))*) => { $(
        impl<$($field: FromRow),+> FromRow for ($($field,)+) {
            const COLUMNS: usize = 0 $(+ $field::COLUMNS)+;

            fn from_row(mut row: &mut [Value]) -> Result<Self, Mismatch> {
                Ok(($($field::take(&mut row)?,)+))
            }
        }
    )* };
}

tuples!((A B) (A B C) (A B C D));

/// Declares a struct whose fields are a statement's columns, in order.
#[macro_export]
macro_rules! row {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type,)* }

        impl $crate::database::FromRow for $name {
            const COLUMNS: usize = 0 $(+ <$type as $crate::database::FromRow>::COLUMNS)*;

            fn from_row(
                mut row: &mut [$crate::database::Value],
            ) -> Result<Self, $crate::database::Mismatch> {
                Ok(Self { $($field: $crate::database::FromRow::take(&mut row)?,)* })
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_group_of_columns_is_none_and_the_next_column_is_still_found() {
        let mut row = [Value::Null, Value::Int(1), Value::Bool(true)];
        let read = <(Option<(i64, i32)>, bool)>::from_row(&mut row);
        assert_eq!(read.unwrap(), (None, true));
    }

    #[test]
    fn a_wrong_type_or_a_missing_column_is_an_error_and_never_none() {
        assert!(Option::<i64>::from_row(&mut [Value::Int(1)]).is_err());
        assert!(<(i32, Option<i32>)>::from_row(&mut [Value::Int(1)]).is_err());
        assert!(DateTime::<Utc>::from_row(&mut [Value::Time(Timestamp(i64::MAX))]).is_err());
    }
}
