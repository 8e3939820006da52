//! What Entente's other crates need from this one. It is no part of the public interface, and may change in
//! any release.
//!
//! | Who | Uses |
//! |---|---|
//! | The simulator, the model checkers and the fuzz targets | [`Driver`] and [`Machine`], to step a protocol with no runner |
//! | `entente` | [`Multiplexer`], to run three protocols over one transport; [`StoredJournal`], to work on a stopped node's logs |
//! | Every crate | [`measure`] for metrics, and [`sync`] for locks that loom can check |

pub mod measure;
pub mod sync;

pub use crate::protocol::driver::{Driver, Observer};
pub use crate::protocol::journal::{Batch, StoredJournal};
pub use crate::protocol::link::{MAX_CLIENT_LINKS, Packets};
pub use crate::protocol::machine::{Input, Machine, Output};
pub use crate::runtime::multiplexer::{Channel, Multiplexer};
