//! The one message of the handshake.
//!
//! The dialler says hello, the acceptor answers, and the dialler confirms. Either of the last two
//! may carry a refusal, so both sides learn the reason. Without the confirmation, a node that wakes from
//! a pause would replace a working connection with each abandoned dial in its listener's backlog.
//!
//! | Bytes | Field, little-endian |
//! |---|---|
//! | 8 | `ENT-WIRE` |
//! | 2, 2 | the oldest and the newest version that the sender speaks |
//! | 8, 8 | the sender's id, and the id that it expects of the other |
//! | 8 | the sender's incarnation: a random number that it draws at each start |
//! | 1, 1 | the lengths of the next two |
//! | | the cluster's name, and the refusal, if any |
//!
//! A client that dials a seed expects `NodeId::UNKNOWN`, which any member answers to.
//!
//! This layout is the same in every version, so that any two nodes can tell why they can't connect.

use entente_core::NodeId;

pub(super) const MAGIC: &[u8; 8] = b"ENT-WIRE";
const VERSION: u16 = 2;
const FIXED: usize = 38;

pub(super) const MAX_TEXT: usize = u8::MAX as usize;

pub(super) struct Hello {
    versions: (u16, u16),
    pub(super) from: NodeId,
    to: NodeId,
    pub(super) incarnation: u64,
    cluster: String,
    /// Why the sender refuses the connection. It is empty if the sender accepts.
    pub(super) refusal: String,
}

/// The result of parsing the bytes that have been read so far.
pub(super) enum Parsed {
    Hello(Hello),
    /// The hello is incomplete. Read no more than this many bytes next, since frames may follow it.
    Needs(usize),
    Garbage,
}

/// Who this node is.
#[derive(Debug)]
pub(super) struct Identity {
    pub(super) id: NodeId,
    pub(super) incarnation: u64,
    pub(super) cluster: String,
}

impl Identity {
    pub(super) fn hello(&self, to: NodeId, refusal: &str) -> Vec<u8> {
        let refusal = &refusal[..refusal.floor_char_boundary(MAX_TEXT)];
        let ids = [self.id.0, to.0, self.incarnation].map(u64::to_le_bytes);
        let lengths = [self.cluster.len() as u8, refusal.len() as u8];
        let version = VERSION.to_le_bytes();
        [
            MAGIC,
            &version[..],
            &version,
            ids.as_flattened(),
            &lengths,
            self.cluster.as_bytes(),
            refusal.as_bytes(),
        ]
        .concat()
    }

    /// Checks a peer's hello. The reason for a refusal names both nodes, so that it makes sense in either
    /// one's log.
    pub(super) fn check(&self, hello: &Hello) -> Result<(), String> {
        let (me, Hello { versions: (oldest, newest), from, to, cluster, .. }) = (self.id, hello);
        Err(if !(oldest..=newest).contains(&&VERSION) {
            format!(
                "node {from} speaks wire versions {oldest} to {newest}, and node {me} speaks {VERSION}; upgrade the older"
            )
        } else if *cluster != self.cluster {
            format!("node {from} is in cluster {cluster:?}, and node {me} in cluster {:?}", self.cluster)
        } else if *to != me && !(*to == NodeId::UNKNOWN && from.is_client()) {
            format!("the address that node {from} has for node {to} leads to node {me}")
        } else if *from == NodeId::UNKNOWN || from.is_client() && me.is_client() {
            format!("node {from} has an id that no peer of node {me} may have")
        } else if *from == me {
            format!("two running processes use the id {me}")
        } else {
            return Ok(());
        })
    }
}

pub(super) fn parse(bytes: &[u8]) -> Parsed {
    if bytes.iter().zip(MAGIC).any(|(found, due)| found != due) {
        return Parsed::Garbage;
    }
    let Some((fixed @ [.., cluster_len, refusal_len], texts)) = bytes.split_first_chunk::<FIXED>() else {
        return Parsed::Needs(FIXED - bytes.len());
    };
    let (cluster_len, refusal_len) = (usize::from(*cluster_len), usize::from(*refusal_len));
    if texts.len() < cluster_len + refusal_len {
        return Parsed::Needs(cluster_len + refusal_len - texts.len());
    }
    let version = |at| u16::from_le_bytes([fixed[at], fixed[at + 1]]);
    let number = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| fixed[at + i]));
    Parsed::Hello(Hello {
        versions: (version(8), version(10)),
        from: NodeId(number(12)),
        to: NodeId(number(20)),
        incarnation: number(28),
        cluster: String::from_utf8_lossy(&texts[..cluster_len]).into_owned(),
        // The refusal is logged, so it must not be able to start a new line of the log.
        refusal: String::from_utf8_lossy(&texts[cluster_len..]).replace(char::is_control, " "),
    })
}
