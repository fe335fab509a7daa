//! Statements' parameters.

use chrono::{DateTime, Utc};

use super::Timestamp;

/// A parameter, in one of the SQL types that every driver can bind. Others go as text, with a cast.
pub enum Param<'a> {
    Bool(Shape<bool>),
    Int(Shape<i32>),
    BigInt(Shape<i64>),
    Float(Shape<f64>),
    Text(Shape<&'a str>),
    Bytes(Shape<&'a [u8]>),
    Json(Shape<&'a serde_json::Value>),
    Time(Shape<Timestamp>),
}

/// One value or an array. `None` is NULL.
pub enum Shape<T> {
    One(Option<T>),
    Array(Vec<Option<T>>),
}

impl<T> Shape<T> {
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Shape<U> {
        match self {
            Self::One(value) => Shape::One(value.map(convert)),
            Self::Array(values) => Shape::Array(
                values
                    .into_iter()
                    .map(|value| value.map(&convert))
                    .collect(),
            ),
        }
    }
}

/// A Rust value that can be a parameter.
pub trait ToParam: Sync {
    fn to_param(&self) -> Param<'_>;
}

/// Implements [`ToParam`] for a type, for an `Option` of it, and for lists of either.
macro_rules! params {
    ($($rust:ty => $variant:ident, $convert:expr;)*) => { $(
        impl ToParam for $rust {
            fn to_param(&self) -> Param<'_> {
                Param::$variant(Shape::One(Some(self)).map($convert))
            }
        }

        impl ToParam for Option<$rust> {
            fn to_param(&self) -> Param<'_> {
                Param::$variant(Shape::One(self.as_ref()).map($convert))
            }
        }

        impl ToParam for &[$rust] {
            fn to_param(&self) -> Param<'_> {
                Param::$variant(Shape::Array(self.iter().map($convert).map(Some).collect()))
            }
        }

        impl ToParam for Vec<$rust> {
            fn to_param(&self) -> Param<'_> {
                Param::$variant(Shape::Array(self.iter().map($convert).map(Some).collect()))
            }
        }

        impl ToParam for Vec<Option<$rust>> {
            fn to_param(&self) -> Param<'_> {
                let values = self.iter().map(|value| value.as_ref().map($convert));
                Param::$variant(Shape::Array(values.collect()))
            }
        }
    )* };
}

params! {
    bool => Bool, Clone::clone;
    i32 => Int, Clone::clone;
    i64 => BigInt, Clone::clone;
    f64 => Float, Clone::clone;
    &str => Text, Clone::clone;
    String => Text, String::as_str;
    &[u8] => Bytes, Clone::clone;
    Vec<u8> => Bytes, Vec::as_slice;
    serde_json::Value => Json, std::convert::identity;
    Timestamp => Time, Clone::clone;
    DateTime<Utc> => Time, |time| Timestamp::from(*time);
}
