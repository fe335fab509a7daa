//! What the marketplace's services share. It needs no database driver.

pub mod messages;
pub mod payments;
pub mod process;
