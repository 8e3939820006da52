//! The runner's threads, when the disk is slow or fails.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use entente_core::wait::After;
use entente_core::{
    Clock, Context, Environment, Host, Inbox, MIN_PACKET, NodeId, Runner, StorageError, Time, Transport,
    TransportError,
};

use crate::disk::Disk;
use crate::wire::{News, Puppet};

/// A world with a clock and no other node.
struct Alone(Instant);

impl Clock for Alone {
    fn now(&self) -> Time {
        Time::ZERO + self.0.elapsed()
    }
}

impl Transport for Alone {
    fn start(&self, _: Inbox) -> Result<(), TransportError> {
        Ok(())
    }

    fn send(&self, _: NodeId, _: &[u8]) {}

    fn max_packet(&self) -> usize {
        MIN_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        Vec::new()
    }
}

/// An event, or why there will be no more.
type Told = Result<News, String>;

struct User(Sender<Told>);

impl Host<Puppet> for User {
    fn on_event(&mut self, news: News, _: &mut After) {
        self.0.send(Ok(news)).unwrap();
    }

    fn on_stop(&mut self, failure: Option<&StorageError>, _: &mut After) {
        self.0.send(Err(failure.map_or("asked".into(), StorageError::to_string))).unwrap();
    }
}

fn start(disk: &Disk) -> (Receiver<Told>, Runner<Puppet, User>) {
    let (user, told) = channel();
    let environment = Environment::new(NodeId(1), Alone(Instant::now()), Alone(Instant::now()), disk);
    let runner = Runner::start(Puppet::default(), User(user), environment).unwrap();
    runner.request(Box::new(commit));
    assert_eq!(next(&told), Ok(News::Said("committed")));
    (told, runner)
}

fn commit(cx: &mut Context<'_, Puppet>) {
    cx.persist("record".into());
    cx.emit(News::Said("committed"));
}

fn next(told: &Receiver<Told>) -> Told {
    told.recv_timeout(Duration::from_secs(30)).expect("the runner is stuck")
}

#[test]
fn after_a_failed_write_or_sync_nothing_is_acknowledged_and_nothing_is_retried() {
    for calls in [&["append"][..], &["append", "sync"]] {
        let (disk, failing) = (Disk::default(), calls[calls.len() - 1]);
        let (told, runner) = start(&disk);
        disk.platter().calls.clear();
        disk.platter().fails = Some(failing);

        runner.request(Box::new(commit));
        assert_eq!(next(&told), Err(format!("could not {failing}: the medium failed")));
        runner.request(Box::new(commit));
        drop(runner);
        assert_eq!(told.try_iter().collect::<Vec<_>>(), []);
        assert_eq!(disk.platter().calls, calls);
    }
}

#[test]
fn timers_and_requests_go_on_while_the_disk_hangs() {
    let disk = Disk::default();
    let (told, runner) = start(&disk);
    let hung = disk.platter();
    runner.request(Box::new(commit));
    for beat in 0..3 {
        runner.request(Box::new(move |cx| cx.set_timer(beat, Duration::from_millis(2))));
        assert_eq!(next(&told), Ok(News::Fired(beat)));
    }
    drop(hung);
    assert_eq!(next(&told), Ok(News::Said("committed")));
    runner.stop();
    assert_eq!(next(&told), Err("asked".into()));
}
