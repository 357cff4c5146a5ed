//! The memory that sockets hold between turns, and the limits on it.
//!
//! A socket that holds any has a *holding* in its loop's ledger. One that reads whole messages and
//! sends whole replies has none, and costs nothing here. Each loop adds its total to its group's only
//! when that has moved by a step. The loop that finds the budget spent *condemns* the worst holdings of
//! the whole group, and each loop sheds its own.

mod account;
mod admission;
mod ledger;
mod pool;

pub(super) use self::account::{Account, Charge};
pub(super) use self::admission::{Load, OutputBudget};
pub(super) use self::ledger::{Side, Usage};
pub(super) use self::pool::{MailboxShare, MemoryPool};
