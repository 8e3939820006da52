//! Each suite passes a sound implementation, and names the rule that each planted bug breaks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use entente_core::{
    Clock, Inbox, Log, NodeId, Storage, StorageError, Time, Transport, TransportError, Visitor,
};

use super::{Broken, check_clock, check_storage_with_power_cuts, clock, storage, transport};

/// Runs the cases side by side, since most of their time goes on waiting. An empty rule must pass.
fn expect<B: Send>(
    cases: impl IntoIterator<Item = (B, &'static str)>,
    check: fn(B, &'static str) -> Result<(), Broken>,
) {
    thread::scope(|scope| {
        for (case, (bug, rule)) in cases.into_iter().enumerate() {
            scope.spawn(move || {
                let result = check(bug, rule);
                assert_eq!(
                    result.as_ref().err().map_or("", |broken| broken.rule),
                    rule,
                    "case {case}: {result:?}"
                );
            });
        }
    });
}

/// A clock that is a function of the true time.
struct Bent(Instant, fn(Duration) -> Duration);

impl Clock for Bent {
    fn now(&self) -> Time {
        Time::ZERO + self.1(self.0.elapsed())
    }
}

#[test]
fn clocks() {
    thread_local!(static OWN_ORIGIN: Instant = Instant::now());
    type Bend = fn(Duration) -> Duration;
    let cases: [(Bend, _); _] = [
        (|time| time, ""),
        (|time| Duration::from_millis(time.as_millis() as u64 / 10 * 10), ""),
        (|_| SystemTime::now().duration_since(UNIX_EPOCH).unwrap(), clock::NO_WALL),
        (|_| OWN_ORIGIN.with(Instant::elapsed), clock::FORWARD),
        (|_| Duration::ZERO, clock::RATE),
        (|time| time.mul_f64(0.95), clock::RATE),
        (|time| time.mul_f64(1.05), clock::RATE),
        (|time| Duration::from_secs(time.as_secs()), clock::RATE),
    ];
    expect(cases, |bend, _| check_clock(Bent(Instant::now(), bend)));
}

#[derive(Clone, Copy, PartialEq)]
enum DiskBug {
    None,
    ListsOnlyFilledLogs,
    SkipsEmptyRecords,
    SortsIndexesAsText,
    IgnoresVisitorErrors,
    TrimsOneTooMany,
    CountsToFindTheNextIndex,
    RemovesByPrefix,
    TakesOnlySmallRecords,
    NeverSyncs,
    ShowsWithoutSyncing,
}

/// For each log, its records and whether each is synced.
type Logs = BTreeMap<String, BTreeMap<u64, (Vec<u8>, bool)>>;

/// The storage, or with a name one of its logs.
#[derive(Clone)]
struct Disk(DiskBug, Arc<Mutex<Logs>>, String);

impl Disk {
    fn with<T>(&self, work: impl FnOnce(&mut BTreeMap<u64, (Vec<u8>, bool)>) -> T) -> T {
        work(self.1.lock().unwrap().entry(self.2.clone()).or_default())
    }
}

impl Storage for Disk {
    fn open(&self, name: &str, visit: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        let mut log = Self(self.0, self.1.clone(), name.into());
        let mut records = log.with(|records| Vec::from_iter(records.clone()));
        records.retain(|(_, (bytes, _))| self.0 != DiskBug::SkipsEmptyRecords || !bytes.is_empty());
        if self.0 == DiskBug::SortsIndexesAsText {
            records.sort_by_key(|(index, _)| index.to_string());
        }
        let result = records.iter().try_for_each(|(index, (bytes, _))| visit(*index, bytes));
        if self.0 != DiskBug::IgnoresVisitorErrors {
            result?;
        }
        if self.0 != DiskBug::ShowsWithoutSyncing {
            log.sync()?;
        }
        Ok(Box::new(log))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        let logs = self.1.lock().unwrap();
        let listed =
            logs.iter().filter(|(_, records)| self.0 != DiskBug::ListsOnlyFilledLogs || !records.is_empty());
        Ok(listed.map(|(name, _)| name.clone()).collect())
    }

    fn remove(&self, name: &str) -> Result<(), StorageError> {
        let goes =
            |other: &str| other == name || self.0 == DiskBug::RemovesByPrefix && other.starts_with(name);
        self.1.lock().unwrap().retain(|other, _| !goes(other));
        Ok(())
    }
}

impl Log for Disk {
    fn append(&mut self, record: &[u8]) -> Result<u64, StorageError> {
        if self.0 == DiskBug::TakesOnlySmallRecords && record.len() > 1 << 20 {
            return Err(StorageError::Refused("too long".into()));
        }
        Ok(self.with(|records| {
            let next = records.keys().next_back().map_or(0, |last| last + 1);
            let next = if self.0 == DiskBug::CountsToFindTheNextIndex { records.len() as u64 } else { next };
            records.insert(next, (record.to_vec(), false));
            next
        }))
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        self.with(|records| {
            records.values_mut().for_each(|(_, synced)| *synced = self.0 != DiskBug::NeverSyncs)
        });
        Ok(())
    }

    fn trim(&mut self, index: u64) -> Result<(), StorageError> {
        let first = index + u64::from(self.0 == DiskBug::TrimsOneTooMany);
        self.with(|records| records.retain(|&index, _| index >= first));
        Ok(())
    }
}

#[test]
fn storages() {
    let cases = [
        (DiskBug::None, ""),
        (DiskBug::ListsOnlyFilledLogs, storage::EMPTY),
        (DiskBug::SkipsEmptyRecords, storage::KEEPS),
        (DiskBug::SortsIndexesAsText, storage::KEEPS),
        (DiskBug::IgnoresVisitorErrors, storage::VISITOR),
        (DiskBug::TrimsOneTooMany, storage::TRIM),
        (DiskBug::CountsToFindTheNextIndex, storage::TRIM),
        (DiskBug::RemovesByPrefix, storage::REMOVE),
        (DiskBug::TakesOnlySmallRecords, storage::LARGEST),
        (DiskBug::NeverSyncs, storage::SYNCED),
        (DiskBug::ShowsWithoutSyncing, storage::SHOWN),
    ];
    expect(cases, |bug, _| {
        let disk = Disk(bug, Arc::default(), String::new());
        let logs = disk.1.clone();
        let cut =
            move || logs.lock().unwrap().values_mut().for_each(|log| log.retain(|_, (_, synced)| *synced));
        check_storage_with_power_cuts(move || Ok(disk.clone()), cut)
    });
}

#[derive(Clone, Copy, PartialEq)]
enum WireBug {
    /// It still loses a third of the packets and repeats another, which is allowed.
    None,
    CountsItselfAsPeer,
    PanicsOnUnknownIds,
    NamesTheReceiverAsSender,
    DeliversWithinSend,
    DropsUrgentPackets,
    CutsLongPackets,
    DeliversUnderTheSendLock,
    BlocksWhenFull,
    KeepsTheInbox,
    JoinsItsOwnThread,
    TellsAClientOfNobody,
    NeverAnswersAClient,
}

type Wires = Mutex<BTreeMap<NodeId, (mpsc::SyncSender<(NodeId, Vec<u8>)>, Inbox)>>;

struct Wire {
    bug: WireBug,
    /// A client has none until it starts.
    id: std::sync::OnceLock<NodeId>,
    wires: Arc<Wires>,
    sent: AtomicU64,
    send_lock: Arc<Mutex<()>>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

impl Transport for Wire {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let (sender, packets) = mpsc::sync_channel(64);
        self.wires.lock().unwrap().insert(*self.id.get_or_init(|| inbox.id()), (sender, inbox.clone()));
        let (bug, send_lock) = (self.bug, self.send_lock.clone());
        *self.reader.lock().unwrap() = Some(thread::spawn(move || {
            for (from, packet) in packets {
                let _held = (bug == WireBug::DeliversUnderTheSendLock).then(|| send_lock.lock());
                inbox.deliver(
                    if bug == WireBug::NamesTheReceiverAsSender { inbox.id() } else { from },
                    &packet,
                );
            }
            if bug == WireBug::KeepsTheInbox {
                std::mem::forget(inbox);
            }
        }));
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        drop(self.send_lock.lock());
        assert!(self.bug != WireBug::PanicsOnUnknownIds || to.0 <= 3, "a planted panic");
        if self.bug == WireBug::NeverAnswersAClient && to.is_client() {
            return;
        }
        let id = *self.id.get().unwrap();
        let Some((sender, inbox)) = self.wires.lock().unwrap().get(&to).cloned() else { return };
        let packet =
            &packet[..packet.len().min(if self.bug == WireBug::CutsLongPackets { 1999 } else { 2000 })];
        for _ in 0..self.sent.fetch_add(1, SeqCst) % 3 {
            match self.bug {
                WireBug::DeliversWithinSend => inbox.deliver(id, packet),
                // Only to one node, so that it can't deadlock at an earlier rule.
                WireBug::BlocksWhenFull if to.0 == 2 => drop(sender.send((id, packet.to_vec()))),
                _ => drop(sender.try_send((id, packet.to_vec()))),
            }
        }
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        if self.bug != WireBug::DropsUrgentPackets {
            self.send(to, packet);
        }
    }

    fn max_packet(&self) -> usize {
        2000
    }

    fn peers(&self) -> Vec<NodeId> {
        if self.bug == WireBug::TellsAClientOfNobody && self.id.get().is_some_and(|id| id.is_client()) {
            return Vec::new();
        }
        (1..=3)
            .map(NodeId)
            .filter(|id| Some(id) != self.id.get() || self.bug == WireBug::CountsItselfAsPeer)
            .collect()
    }

    fn stop(&self) {
        let Some(reader) = self.reader.lock().unwrap().take() else { return };
        self.wires.lock().unwrap().remove(self.id.get().unwrap());
        if self.bug == WireBug::JoinsItsOwnThread {
            // A real join of oneself panics on some systems and hangs on others.
            while !reader.is_finished() {
                thread::sleep(Duration::from_millis(20));
            }
        }
    }
}

#[test]
fn transports() {
    let cases = [
        (WireBug::None, ""),
        (WireBug::CountsItselfAsPeer, transport::SETUP),
        (WireBug::PanicsOnUnknownIds, transport::START),
        (WireBug::NamesTheReceiverAsSender, transport::DELIVERY),
        (WireBug::DeliversWithinSend, transport::DELIVERY),
        (WireBug::DropsUrgentPackets, transport::DELIVERY),
        (WireBug::CutsLongPackets, transport::SIZES),
        (WireBug::DeliversUnderTheSendLock, transport::ANSWER),
        (WireBug::BlocksWhenFull, transport::NO_BLOCKING),
        (WireBug::KeepsTheInbox, transport::STOP),
        (WireBug::JoinsItsOwnThread, transport::STOP_WITHIN),
        (WireBug::TellsAClientOfNobody, transport::CLIENT_MEETS),
        (WireBug::NeverAnswersAClient, transport::CLIENT_ANSWERED),
    ];
    expect(cases, |bug, rule| {
        let wires = Arc::<Wires>::default();
        transport::check(rule, true, move |id| {
            let (sent, send_lock, reader) = Default::default();
            Wire {
                bug,
                id: id.map(Into::into).unwrap_or_default(),
                wires: wires.clone(),
                sent,
                send_lock,
                reader,
            }
        })
    });
}
