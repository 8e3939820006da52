use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use entente_mutex_algos::local::Semaphore;

use super::{MOMENT, Task, block_on, fail_on_hang, poll, until, waker};

#[test]
fn counts_permits() {
    let semaphore = Semaphore::new(2);
    let permit = semaphore.acquire();
    semaphore.acquire().forget();
    assert!(!semaphore.try_wait() && semaphore.try_acquire().is_none());
    assert!(semaphore.acquire_timeout(Duration::ZERO).is_none());
    assert_eq!(semaphore.available(), 0);
    drop(permit);
    semaphore.signal().unwrap();
    assert_eq!(semaphore.available(), 2);
}

#[test]
fn overflow_is_refused_and_no_permit_is_lost() {
    let semaphore = Semaphore::new(Semaphore::MAX_PERMITS);
    assert!(semaphore.signal().is_err());
    assert_eq!(semaphore.available(), Semaphore::MAX_PERMITS);
    let permit = semaphore.acquire();
    semaphore.signal().unwrap();
    drop(permit);
    assert!(semaphore.signal().is_err());
    assert_eq!(semaphore.available(), Semaphore::MAX_PERMITS + 1);
}

#[test]
#[should_panic(expected = "can count at most")]
fn too_many_permits_are_refused() {
    Semaphore::new(usize::MAX);
}

#[test]
fn a_timeout_is_never_early_and_leaves_the_queue() {
    let (semaphore, start) = (Semaphore::new(0), Instant::now());
    assert!(!semaphore.wait_timeout(MOMENT));
    assert!(start.elapsed() >= MOMENT);
    semaphore.signal().unwrap();
    assert_eq!((semaphore.available(), semaphore.waiting()), (1, 0));
}

#[test]
fn threads_and_tasks_are_served_in_order_of_arrival() {
    fail_on_hang(|| {
        let (semaphore, order) = (&Semaphore::new(0), &Mutex::new(Vec::new()));
        thread::scope(|threads| {
            for arrival in 0..6 {
                threads.spawn(move || {
                    let _permit = match arrival % 3 {
                        0 => semaphore.acquire(),
                        1 => semaphore.acquire_timeout(Duration::MAX).unwrap(),
                        _ => block_on(semaphore.acquire_async()),
                    };
                    order.lock().unwrap().push(arrival);
                });
                until(|| semaphore.waiting() > arrival);
            }
            semaphore.signal().unwrap();
        });
        assert_eq!(*order.lock().unwrap(), [0, 1, 2, 3, 4, 5]);
    });
}

#[test]
fn a_newcomer_cannot_overtake() {
    let semaphore = Semaphore::new(0);
    let (mut first, second) = (Task::waiting(semaphore.wait_async()), Task::waiting(semaphore.wait_async()));
    assert!(first.poll().is_pending(), "a spurious poll keeps its place and renews its waker");
    semaphore.signal().unwrap();
    assert!(!semaphore.try_wait());
    assert!(first.woken() && !second.woken());
    assert!(first.poll().is_ready());
}

#[test]
fn a_future_holds_nothing_before_its_first_poll_or_after_its_drop() {
    let semaphore = Semaphore::new(0);
    let _unpolled = semaphore.acquire_async();
    let [cancelled, first, second] = [(); 3].map(|()| Task::waiting(semaphore.acquire_async()));
    drop(cancelled);
    semaphore.signal().unwrap();
    assert!(first.woken() && !second.woken());
    drop(first);
    assert!(second.woken());
    drop(second);
    assert_eq!((semaphore.available(), semaphore.waiting()), (1, 0));
}

#[test]
fn dropping_a_waker_may_drop_a_permit_of_the_same_semaphore() {
    static SEMAPHORE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(1));
    fail_on_hang(|| {
        for fate in ["replaced", "cancelled", "woken"] {
            let permit = SEMAPHORE.acquire();
            let mut future = Box::pin(SEMAPHORE.wait_async());
            assert!(poll(&mut future, &waker(move || _ = format!("{permit:?}"))).is_pending());
            match fate {
                "replaced" => assert!(poll(&mut future, Waker::noop()).is_pending()),
                "woken" => SEMAPHORE.signal().unwrap(),
                _ => {}
            }
            drop(future);
            assert_eq!(SEMAPHORE.available(), 1 + usize::from(fate == "woken"), "{fate}");
        }
    });
}

#[test]
fn never_admits_more_than_its_permits() {
    fail_on_hang(|| {
        let (semaphore, inside) = (&Semaphore::new(2), &AtomicUsize::new(0));
        thread::scope(|threads| {
            for worker in 0..8 {
                threads.spawn(move || {
                    for round in 0..60 {
                        let permit = match (worker + round) % 4 {
                            0 => Some(semaphore.acquire()),
                            1 => semaphore.try_acquire(),
                            2 => semaphore.acquire_timeout(Duration::from_micros(round)),
                            _ => Some(block_on(semaphore.acquire_async())),
                        };
                        let Some(_permit) = permit else { continue };
                        assert!(inside.fetch_add(1, SeqCst) < 2);
                        thread::yield_now();
                        inside.fetch_sub(1, SeqCst);
                    }
                });
            }
        });
        assert_eq!((semaphore.available(), semaphore.waiting()), (2, 0));
    });
}
