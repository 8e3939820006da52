//! The producer-consumer problem in its three classic forms, and the two mistakes that lead to them.
//!
//! `cargo run -p entente-mutex-algos --example producer_consumer`
//!
//! A producer hands numbers to a consumer through a few slots. It must not overwrite a slot that
//! hasn't been read, and the consumer must not read one that hasn't been written.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use entente_mutex_algos::local::{BoundedBuffer, Semaphore, TasMutex, TtasMutex};

const SLOTS: usize = 8;
const ITEMS: usize = 1_000;

/// Passes every item from one thread to another, and checks what arrives.
fn exchange(name: &str, put: impl Fn(usize) + Sync, get: impl Fn() -> usize) {
    let received: Vec<_> = thread::scope(|threads| {
        threads.spawn(|| (0..ITEMS).for_each(&put));
        (0..ITEMS).map(|_| get()).collect()
    });
    assert!(received.into_iter().eq(0..ITEMS), "{name}: items were lost, repeated or reordered");
    println!("{name:<22}all {ITEMS} items arrived, in order");
}

fn spin_while(condition: impl Fn() -> bool) {
    while condition() {
        thread::yield_now();
    }
}

/// This form needs no lock, since each counter has one writer. A second producer or consumer would break it,
/// and both sides burn a core while they wait.
fn busy_waiting() {
    let slots: [AtomicUsize; SLOTS] = Default::default();
    let (produced, consumed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let put = |item| {
        let next = produced.load(SeqCst);
        spin_while(|| next - consumed.load(SeqCst) == SLOTS);
        slots[next % SLOTS].store(item, SeqCst);
        produced.store(next + 1, SeqCst);
    };
    let get = || {
        let next = consumed.load(SeqCst);
        spin_while(|| produced.load(SeqCst) == next);
        let item = slots[next % SLOTS].load(SeqCst);
        consumed.store(next + 1, SeqCst);
        item
    };
    exchange("busy waiting", put, get);
}

/// This form is correct for any number of threads, but they still poll. Each must release the mutex between
/// checks, or the other side could never change what it is waiting for.
fn with_a_mutex() {
    let slots = TtasMutex::new(VecDeque::new());
    let lock_when = |ready: fn(usize) -> bool| loop {
        let held = slots.lock();
        if ready(held.len()) {
            return held;
        }
        drop(held);
        thread::yield_now();
    };
    let put = |item| lock_when(|len| len < SLOTS).push_back(item);
    let get = || lock_when(|len| len > 0).pop_front().unwrap();
    exchange("with a mutex", put, get);
}

/// Dijkstra's solution, where waiters sleep. The wait comes before the lock: the other way round,
/// a producer would sleep on a full buffer holding the mutex that the consumer needs.
fn with_semaphores() {
    let slots = TtasMutex::new(VecDeque::new());
    let (empty, full) = (Semaphore::new(SLOTS), Semaphore::new(0));
    let put = |item| {
        empty.wait();
        slots.lock().push_back(item);
        full.signal().unwrap();
    };
    let get = || {
        full.wait();
        let item = slots.lock().pop_front().unwrap();
        empty.signal().unwrap();
        item
    };
    exchange("with semaphores", put, get);
}

/// What a program would use.
fn with_a_bounded_buffer() {
    let buffer = BoundedBuffer::new(SLOTS);
    exchange("with BoundedBuffer", |item| buffer.push(item).unwrap(), || buffer.pop().unwrap());
}

/// Two threads keep one count of items, each update inside `guard`. Returns how many were lost.
/// Whether a wrong guard loses any is a matter of luck here; `tests/loom.rs` finds the bad
/// interleaving every time.
fn count(name: &str, guard: impl Fn(&dyn Fn()) + Sync) -> usize {
    const EACH: usize = 1_000_000;
    let count = AtomicUsize::new(0);
    let add_one = || count.store(count.load(SeqCst) + 1, SeqCst);
    thread::scope(|threads| {
        for _ in 0..2 {
            threads.spawn(|| (0..EACH).for_each(|_| guard(&add_one)));
        }
    });
    let lost = 2 * EACH - count.into_inner();
    println!("{name:<22}lost {lost} of {} updates", 2 * EACH);
    lost
}

fn main() {
    println!("Two threads share a count:");
    count("unguarded", |update| update());

    let locked = AtomicBool::new(false);
    count("check, then set", |update| {
        spin_while(|| locked.load(SeqCst));
        // The other thread can pass the same check here.
        locked.store(true, SeqCst);
        update();
        locked.store(false, SeqCst);
    });

    let lock = TasMutex::new(());
    let lost = count("test-and-set", |update| {
        let _held = lock.lock();
        update();
    });
    assert_eq!(lost, 0);

    println!("\nA producer and a consumer share {SLOTS} slots:");
    busy_waiting();
    with_a_mutex();
    with_semaphores();
    with_a_bounded_buffer();
}

#[test]
fn every_correct_form_passes_its_own_check() {
    main();
}
