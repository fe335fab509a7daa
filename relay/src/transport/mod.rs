//! Messages on the wire, and the broker that carries them.

pub mod amqp;
pub mod envelope;
pub mod foreign;
