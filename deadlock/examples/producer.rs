//! A producer that takes the mutex before it waits for a free slot deadlocks. This shows the report, and
//! then the order that works.
//!
//! `cargo run -p entente-deadlock --example producer`

use std::collections::VecDeque;
use std::sync::mpsc;
use std::thread;

use entente_deadlock::Error;
use entente_deadlock::sync::{Mutex, Owner, Permit, Semaphore};

const SLOTS: u32 = 2;
const ITEMS: u32 = 1000;

struct Buffer {
    free_slots: Semaphore,
    /// Each item keeps its slot until the consumer drops it.
    items: Mutex<VecDeque<(u32, Permit)>>,
    consumer: Owner,
}

impl Buffer {
    fn put_wrongly(&self, item: u32, on_locked: impl Fn()) -> Result<(), Error> {
        let mut items = self.items.lock()?;
        on_locked();
        let mut slot = self.free_slots.acquire(1)?;
        slot.pass_to(&self.consumer);
        items.push_back((item, slot));
        Ok(())
    }

    fn put(&self, item: u32) -> Result<(), Error> {
        let mut slot = self.free_slots.acquire(1)?;
        slot.pass_to(&self.consumer);
        self.items.lock()?.push_back((item, slot));
        Ok(())
    }

    fn take(&self) -> Result<Option<u32>, Error> {
        Ok(self.consumer.lock(&self.items).wait()?.pop_front().map(|(item, _slot)| item))
    }
}

fn main() -> Result<(), Error> {
    let buffer = &Buffer {
        free_slots: Semaphore::new("free slots", SLOTS),
        items: Mutex::new("buffer", VecDeque::new()),
        consumer: Owner::new("consumer"),
    };
    let (filled, next_item) = mpsc::channel();

    let produce = move || {
        let announce = || filled.send(()).expect("the consumer listens");
        for item in 0..SLOTS {
            buffer.put_wrongly(item, || ())?;
        }
        // The buffer is full, and the consumer comes just as the producer has locked it.
        let Err(Error::Deadlock(deadlock)) = buffer.put_wrongly(SLOTS, announce) else {
            panic!("the producer, which is younger, should have been the victim")
        };
        println!("Mutex first, then a slot:\n\n{deadlock:#}\n\n{}", deadlock.to_dot());

        (1..SLOTS).for_each(|_| announce());
        (SLOTS..ITEMS).try_for_each(|item| buffer.put(item).map(|()| announce()))
    };

    thread::scope(|scope| {
        let producer = thread::Builder::new().name("producer".into()).spawn_scoped(scope, produce);
        let taken = next_item.iter().map(|()| buffer.take()).collect::<Result<Vec<_>, _>>()?;
        producer.expect("a thread starts").join().expect("the producer doesn't panic")?;
        assert!(taken.into_iter().eq((0..ITEMS).map(Some)));
        println!("A slot first, then the mutex: all {ITEMS} items arrived in order.");
        Ok(())
    })
}
