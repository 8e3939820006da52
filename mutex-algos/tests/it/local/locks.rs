use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;

use entente_mutex_algos::local::lock_api::{Mutex, RawMutex};
use entente_mutex_algos::local::{RawTasLock, RawTicketLock, RawTtasLock};

use super::fail_on_hang;

fn behaves_as_a_lock<R: RawMutex + Sync>() {
    let counter = Mutex::<R, usize>::new(0);
    let held = counter.try_lock().unwrap();
    assert!(counter.is_locked() && counter.try_lock().is_none());
    drop(held);

    let panicked = catch_unwind(AssertUnwindSafe(|| {
        let _held = counter.lock();
        panic!("while holding the lock");
    }));
    assert!(panicked.is_err() && !counter.is_locked());

    let thread_count = 2 * thread::available_parallelism().unwrap().get() + 2;
    let start = Barrier::new(thread_count);
    thread::scope(|threads| {
        for _ in 0..thread_count {
            threads.spawn(|| {
                start.wait();
                for round in 0..100 {
                    let mut held = counter.try_lock().unwrap_or_else(|| counter.lock());
                    let seen = black_box(*held);
                    if round % 25 == 0 {
                        thread::yield_now();
                    }
                    *held = seen + 1;
                }
            });
        }
    });
    assert_eq!(counter.into_inner(), thread_count * 100);
}

#[test]
fn tas_serves_more_threads_than_cores() {
    fail_on_hang(behaves_as_a_lock::<RawTasLock>);
}

#[test]
fn ttas_serves_more_threads_than_cores() {
    fail_on_hang(behaves_as_a_lock::<RawTtasLock>);
}

#[test]
fn ticket_serves_more_threads_than_cores() {
    fail_on_hang(behaves_as_a_lock::<RawTicketLock>);
}
