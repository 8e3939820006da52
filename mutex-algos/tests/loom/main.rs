//! The interleavings of the in-process primitives and of [`loans`], as shipped, and of two that are wrong.
//!
//! `RUSTFLAGS="--cfg entente_loom" cargo test -p entente-mutex-algos --test loom --target-dir target/loom`
//!
//! A model is explored up to three preemptions and a large one up to two, unless
//! `LOOM_MAX_PREEMPTIONS` says otherwise. A lost wake-up shows as a deadlock. Time doesn't pass
//! under loom, so the only timeout that expires is zero.

#![cfg(entente_loom)]
#![expect(unsafe_code, reason = "loom watches plain data through raw pointers")]

mod loans;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::task::{Context, Waker};
use std::time::Duration;

use entente_mutex_algos::local::lock_api::{Mutex, RawMutex};
use entente_mutex_algos::local::{
    BoundedBuffer, PopError, PushError, RawTasLock, RawTicketLock, RawTtasLock, Semaphore,
};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::thread::{self, JoinHandle};

fn model(body: impl Fn() + Send + Sync + 'static) {
    explore(3, body);
}

fn large_model(body: impl Fn() + Send + Sync + 'static) {
    explore(2, body);
}

fn explore(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(body);
}

fn spawn<S: 'static, R: 'static>(shared: &Arc<S>, work: impl FnOnce(&S) -> R + 'static) -> JoinHandle<R> {
    let shared = Arc::clone(shared);
    thread::spawn(move || work(&shared))
}

/// Runs `work` on two threads at once.
fn twice<S: 'static, R: 'static>(shared: &Arc<S>, work: fn(&S) -> R) -> [R; 2] {
    let other = spawn(shared, work);
    [work(shared), other.join().unwrap()]
}

/// Puts a future in the wait queue, with a waker that does nothing.
fn stalled<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    future
}

/// Plain data: loom fails the model if two accesses to it aren't ordered.
#[derive(Default)]
struct Counter(UnsafeCell<u32>);

impl Counter {
    fn bump(&self) -> u32 {
        // SAFETY: loom runs one thread at a time, and panics before an access that would race.
        self.0.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }
}

#[test]
#[should_panic(expected = "an update was lost")]
fn an_unguarded_counter_loses_an_update() {
    model(|| {
        let counter = Arc::new(AtomicU32::new(0));
        twice(&counter, |counter| counter.store(counter.load(SeqCst) + 1, SeqCst));
        assert_eq!(counter.load(SeqCst), 2, "an update was lost");
    });
}

#[test]
#[should_panic(expected = "both threads hold the lock")]
fn a_check_then_set_lock_admits_two() {
    model(|| {
        let entered = twice(&Arc::new(AtomicBool::new(false)), |locked| {
            let free = !locked.load(Acquire);
            if free {
                locked.store(true, Release);
            }
            free
        });
        assert_ne!(entered, [true, true], "both threads hold the lock");
    });
}

fn excludes<R: RawMutex + 'static>() {
    let fresh = || {
        let mutex = Arc::new(Mutex::<R, Counter>::default());
        // The first use creates the lock's atomics, which must happen before it is shared.
        assert!(!mutex.is_locked());
        mutex
    };
    model(move || {
        let mutex = fresh();
        twice(&mutex, |mutex| mutex.lock().bump());
        assert_eq!(mutex.try_lock().unwrap().bump(), 3);
    });
    model(move || {
        let mutex = fresh();
        let other = spawn(&mutex, |mutex| [(); 2].map(|()| mutex.try_lock().map(|held| held.bump())));
        mutex.lock().bump();
        let entries = other.join().unwrap().iter().flatten().count() as u32;
        assert_eq!(mutex.try_lock().unwrap().bump(), entries + 2);
    });
}

#[test]
fn tas_excludes() {
    excludes::<RawTasLock>();
}

#[test]
fn ttas_excludes() {
    excludes::<RawTtasLock>();
}

#[test]
fn ticket_excludes() {
    excludes::<RawTicketLock>();
}

#[test]
fn semaphore_of_one_excludes() {
    large_model(|| {
        let shared = Arc::new((Semaphore::new(1), Counter::default()));
        let enter = |(semaphore, counter): &(Semaphore, Counter)| {
            let _permit = semaphore.acquire();
            counter.bump();
        };
        let third = spawn(&shared, enter);
        twice(&shared, enter);
        third.join().unwrap();
        assert_eq!((shared.0.available(), shared.1.bump()), (1, 4));
    });
}

#[test]
fn semaphore_loses_no_signal() {
    large_model(|| {
        let semaphore = Arc::new(Semaphore::new(0));
        let signallers = [(); 2].map(|()| spawn(&semaphore, Semaphore::signal));
        semaphore.wait();
        semaphore.wait();
        signallers.into_iter().for_each(|signaller| signaller.join().unwrap().unwrap());
        assert_eq!(semaphore.available(), 0);
    });
}

#[test]
fn semaphore_timeout_takes_the_permit_or_leaves_it() {
    model(|| {
        let semaphore = Arc::new(Semaphore::new(0));
        let waiter = spawn(&semaphore, |semaphore| semaphore.wait_timeout(Duration::ZERO));
        semaphore.signal().unwrap();
        let taken = waiter.join().unwrap();
        assert_eq!((semaphore.available(), semaphore.waiting()), (usize::from(!taken), 0));
    });
}

#[test]
fn semaphore_passes_on_the_permit_of_a_dropped_future() {
    model(|| {
        let semaphore = Arc::new(Semaphore::new(0));
        let first = stalled(semaphore.wait_async());
        let second = spawn(&semaphore, Semaphore::wait);
        let signaller = spawn(&semaphore, Semaphore::signal);
        drop(first);
        signaller.join().unwrap().unwrap();
        second.join().unwrap();
        assert_eq!(semaphore.available(), 0);
    });
}

#[test]
fn semaphore_lets_nobody_overtake() {
    model(|| {
        let semaphore = Arc::new(Semaphore::new(0));
        let mut first = stalled(semaphore.wait_async());
        let newcomer = spawn(&semaphore, |semaphore| semaphore.wait_timeout(Duration::ZERO));
        semaphore.signal().unwrap();
        assert!(!newcomer.join().unwrap());
        assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
    });
}

fn buffer<T>(capacity: usize, items: impl IntoIterator<Item = T>) -> Arc<BoundedBuffer<T>> {
    let buffer = BoundedBuffer::new(capacity);
    items.into_iter().for_each(|item| buffer.try_push(item).unwrap());
    Arc::new(buffer)
}

#[test]
fn buffer_delivers_in_order_across_laps() {
    for capacity in [1, 2] {
        large_model(move || {
            let buffer = buffer(capacity, []);
            let producer = spawn(&buffer, |buffer| (0..3).try_for_each(|item| buffer.push(item)));
            assert_eq!([(); 3].map(|()| buffer.pop()), [Ok(0), Ok(1), Ok(2)]);
            producer.join().unwrap().unwrap();
        });
    }
}

#[test]
fn buffer_takes_from_two_producers() {
    model(|| {
        let buffer = buffer(2, [0]);
        let other = spawn(&buffer, |buffer| buffer.push(1));
        let mine = buffer.try_push(2);
        assert_eq!(buffer.pop(), Ok(0));
        other.join().unwrap().unwrap();
        let mut rest = Vec::from_iter(mine.err().map(PushError::into_inner));
        rest.extend(std::iter::from_fn(|| buffer.try_pop().ok()));
        rest.sort_unstable();
        assert_eq!(rest, [1, 2]);
    });
}

#[test]
fn buffer_gives_each_item_to_one_consumer() {
    model(|| {
        let buffer = buffer(2, [1]);
        let other = spawn(&buffer, BoundedBuffer::pop);
        let mine = buffer.try_pop();
        buffer.push(2).unwrap();
        let mut popped = [other.join().unwrap(), mine.or_else(|_| buffer.try_pop())].map(Result::unwrap);
        popped.sort_unstable();
        assert_eq!((popped, buffer.len()), ([1, 2], 0));
    });
}

#[test]
fn buffer_wakes_a_consumer_for_each_item() {
    large_model(|| {
        let buffer = buffer(2, []);
        let consumers = [(); 2].map(|()| spawn(&buffer, BoundedBuffer::pop));
        [1, 2].into_iter().for_each(|item| buffer.push(item).unwrap());
        assert_eq!(consumers.map(|consumer| consumer.join().unwrap().unwrap()).iter().sum::<u32>(), 3);
    });
}

#[test]
fn buffer_close_loses_no_item_that_was_accepted() {
    model(|| {
        let buffer = buffer(1, []);
        let producer = spawn(&buffer, |buffer| buffer.push(1));
        let closer = spawn(&buffer, BoundedBuffer::close);
        let outcome = (buffer.pop(), producer.join().unwrap());
        assert!(matches!(outcome, (Ok(1), Ok(())) | (Err(PopError::Closed), Err(PushError::Closed(1)))));
        assert!(closer.join().unwrap());
    });
}

#[test]
fn buffer_close_wakes_a_producer() {
    model(|| {
        let buffer = buffer(1, [0]);
        let producer = spawn(&buffer, |buffer| buffer.push(1));
        buffer.close();
        assert_eq!(producer.join().unwrap(), Err(PushError::Closed(1)));
    });
}

#[test]
fn buffer_passes_on_the_notification_of_a_dropped_consumer() {
    model(|| {
        let buffer = buffer(1, []);
        let first = stalled(buffer.pop_async());
        let second = spawn(&buffer, BoundedBuffer::pop);
        let producer = spawn(&buffer, |buffer| buffer.push(1));
        drop(first);
        assert_eq!((producer.join().unwrap(), second.join().unwrap()), (Ok(()), Ok(1)));
    });
}

#[test]
fn buffer_passes_on_the_notification_of_a_dropped_producer() {
    model(|| {
        let buffer = buffer(1, [0]);
        let first = stalled(buffer.push_async(1));
        let second = spawn(&buffer, |buffer| buffer.push(2));
        let consumer = spawn(&buffer, BoundedBuffer::pop);
        drop(first);
        assert_eq!((consumer.join().unwrap(), second.join().unwrap()), (Ok(0), Ok(())));
        assert_eq!(buffer.try_pop(), Ok(2));
    });
}

#[test]
fn buffer_drops_what_is_left() {
    model(|| {
        let alive = Arc::new(());
        let (buffer, item) = (buffer(1, [Arc::clone(&alive)]), Arc::clone(&alive));
        let producer = spawn(&buffer, |buffer| buffer.push_timeout(item, Duration::ZERO).is_ok());
        buffer.pop_timeout(Duration::ZERO).unwrap();
        let pushed = producer.join().unwrap();
        assert_eq!(Arc::strong_count(&alive), 1 + usize::from(pushed));
        drop(buffer);
        assert_eq!(Arc::strong_count(&alive), 1);
    });
}
