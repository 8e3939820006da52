use std::collections::VecDeque;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::task::{Poll::Ready, Waker};
use std::time::{Duration, Instant};
use std::{iter, thread};

use entente_mutex_algos::local::{BoundedBuffer, PopError, PushError};

use super::{MOMENT, Task, block_on, fail_on_hang, poll, waker};

fn full() -> BoundedBuffer<u32> {
    let buffer = BoundedBuffer::new(1);
    buffer.push(0).unwrap();
    buffer
}

/// Bit `n` of a script says whether step `n` pushes or pops.
#[test]
fn agrees_with_a_plain_queue_on_every_short_script() {
    for (capacity, script) in (1..=5).flat_map(|capacity| (0..1 << 12).map(move |script| (capacity, script)))
    {
        let (buffer, mut model) = (BoundedBuffer::new(capacity), VecDeque::new());
        for step in 0..36 {
            if script >> (step % 12) & 1 == 0 {
                assert_eq!(buffer.try_pop(), model.pop_front().ok_or(PopError::Empty));
            } else if model.len() == capacity {
                assert_eq!(buffer.try_push(step), Err(PushError::Full(step)));
            } else {
                assert_eq!(buffer.try_push(step), Ok(()));
                model.push_back(step);
            }
            assert_eq!((buffer.len(), buffer.is_empty()), (model.len(), model.is_empty()));
        }
        assert!(buffer.close() && buffer.is_closed() && !buffer.close());
        assert_eq!(buffer.try_push(99), Err(PushError::Closed(99)));
        assert!(iter::from_fn(|| buffer.try_pop().ok()).eq(model));
        assert_eq!((buffer.try_pop(), buffer.capacity()), (Err(PopError::Closed), capacity));
    }
}

#[test]
#[should_panic(expected = "at least 1")]
fn no_capacity_is_refused() {
    BoundedBuffer::<u8>::new(0);
}

#[test]
#[should_panic(expected = "no room for a bounded buffer")]
fn an_impossible_capacity_is_refused() {
    BoundedBuffer::<u8>::new(usize::MAX);
}

#[test]
fn timeouts_are_never_early_and_hand_the_item_back() {
    let (buffer, start) = (full(), Instant::now());
    assert_eq!(buffer.push_timeout(7, MOMENT), Err(PushError::TimedOut(7)));
    assert_eq!(buffer.pop_timeout(Duration::ZERO), Ok(0));
    assert_eq!(buffer.pop_timeout(MOMENT), Err(PopError::TimedOut));
    assert!(start.elapsed() >= 2 * MOMENT);
    buffer.close();
    assert_eq!(buffer.push_timeout(7, Duration::MAX), Err(PushError::Closed(7)));
    assert_eq!(buffer.pop_timeout(Duration::MAX), Err(PopError::Closed));
}

#[test]
fn close_wakes_every_waiter() {
    let (full, empty) = (full(), BoundedBuffer::<u32>::new(1));
    let producers = [1, 2].map(|item| (item, Task::waiting(full.push_async(item))));
    let consumers = [(); 2].map(|()| Task::waiting(empty.pop_async()));
    assert!(full.close() && empty.close());
    for (item, mut producer) in producers {
        assert!(producer.woken());
        assert_eq!(producer.poll(), Ready(Err(PushError::Closed(item))));
    }
    for mut consumer in consumers {
        assert!(consumer.woken());
        assert_eq!(consumer.poll(), Ready(Err(PopError::Closed)));
    }
    assert_eq!(full.pop(), Ok(0));
}

#[test]
fn a_consumer_dropped_after_its_wake_passes_the_item_on() {
    let buffer = BoundedBuffer::new(1);
    let _unpolled = buffer.pop_async();
    let (first, mut second) = (Task::waiting(buffer.pop_async()), Task::waiting(buffer.pop_async()));
    buffer.push(7).unwrap();
    assert!(first.woken() && !second.woken());
    drop(first);
    assert!(second.woken());
    assert_eq!(second.poll(), Ready(Ok(7)));
}

#[test]
fn a_producer_that_gives_up_passes_the_room_on_and_keeps_its_item() {
    let buffer = full();
    let _unpolled = buffer.push_async(9);
    let mut first = buffer.push_async(1);
    assert!(poll(&mut first, Waker::noop()).is_pending());
    let mut second = Task::waiting(buffer.push_async(2));
    assert_eq!((buffer.pop(), second.woken()), (Ok(0), false));
    assert_eq!((first.into_inner(), second.woken()), (Some(1), true));
    assert_eq!((second.poll(), buffer.pop()), (Ready(Ok(())), Ok(2)));
}

#[test]
fn a_waiter_that_was_overtaken_keeps_its_place() {
    let buffer = BoundedBuffer::new(1);
    let (mut first, second) = (Task::waiting(buffer.pop_async()), Task::waiting(buffer.pop_async()));
    buffer.push(1).unwrap();
    assert_eq!(buffer.try_pop(), Ok(1));
    assert!(first.poll().is_pending());
    buffer.push(2).unwrap();
    assert!(first.woken() && !second.woken());
}

struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl OnDrop {
    fn run(&self) {
        self.0();
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.run();
    }
}

#[test]
fn wakers_and_items_may_come_back_into_the_buffer() {
    fail_on_hang(|| {
        for fate in ["replaced", "cancelled", "woken", "closed"] {
            let buffer = Arc::new(BoundedBuffer::new(1));
            // Closing takes both of the buffer's locks.
            let closer = || {
                let buffer = Arc::clone(&buffer);
                OnDrop(Box::new(move || _ = buffer.close()))
            };
            buffer.push(None).unwrap();
            let (mut push, in_waker) = (buffer.push_async(Some(closer())), closer());
            assert!(poll(&mut push, &waker(move || in_waker.run())).is_pending());
            match fate {
                "replaced" => assert!(poll(&mut push, Waker::noop()).is_pending()),
                "woken" => assert!(buffer.pop().is_ok()),
                "closed" => assert!(buffer.close()),
                _ => {}
            }
            assert_eq!(buffer.is_closed(), fate != "cancelled");
            drop(push);
            assert!(buffer.is_closed());
        }
    });
}

#[test]
fn every_item_is_dropped_once_even_if_one_panics() {
    let alive = Arc::new(());
    let item = |panics: bool| (Arc::clone(&alive), OnDrop(Box::new(move || assert!(!panics))));
    let buffer = BoundedBuffer::new(3);
    for panics in [false, false, true] {
        buffer.push(item(panics)).unwrap();
    }
    drop(buffer.try_push(item(false)).unwrap_err().into_inner());
    drop(buffer.push_timeout(item(false), Duration::ZERO).unwrap_err());
    drop(Task::waiting(buffer.push_async(item(false))));
    drop(buffer.pop());
    buffer.push(item(false)).unwrap();
    assert_eq!(Arc::strong_count(&alive), 1 + 3);
    assert!(catch_unwind(move || drop(buffer)).is_err());
    assert_eq!(Arc::strong_count(&alive), 1);
}

const STYLES: usize = 3;
const SHORT_TIMEOUT: Duration = Duration::from_micros(20);

fn produce<T>(buffer: &BoundedBuffer<T>, style: usize, mut item: T) {
    loop {
        let pushed = match style {
            0 => buffer.push(item),
            1 => block_on(buffer.push_async(item)),
            _ => buffer.push_timeout(item, SHORT_TIMEOUT),
        };
        let Err(PushError::TimedOut(refused)) = pushed else { return pushed.unwrap() };
        item = refused;
    }
}

fn consume<T>(buffer: &BoundedBuffer<T>, style: usize) -> Option<T> {
    let attempt = || match style {
        0 => buffer.pop(),
        1 => block_on(buffer.pop_async()),
        _ => buffer.pop_timeout(SHORT_TIMEOUT),
    };
    iter::repeat_with(attempt).find(|popped| !matches!(popped, Err(PopError::TimedOut)))?.ok()
}

#[test]
fn many_producers_and_consumers_lose_repeat_and_reorder_nothing() {
    fail_on_hang(|| {
        for (capacity, each) in [(1, 200), (3, 500), (64, 10_000)] {
            let buffer = &BoundedBuffer::new(capacity);
            let items = |style| (0..each).map(move |serial| Box::new((style, serial)));
            let batches = thread::scope(|threads| {
                let consumers: [_; STYLES] = std::array::from_fn(|style| {
                    threads.spawn(move || iter::from_fn(|| consume(buffer, style)).collect::<Vec<_>>())
                });
                let producers: [_; STYLES] = std::array::from_fn(|style| {
                    threads.spawn(move || items(style).for_each(|item| produce(buffer, style, item)))
                });
                producers.into_iter().for_each(|producer| producer.join().unwrap());
                buffer.close();
                consumers.map(|consumer| consumer.join().unwrap())
            });
            for batch in &batches {
                assert!((0..STYLES).all(|style| batch.iter().filter(|item| item.0 == style).is_sorted()));
            }
            let mut all = batches.concat();
            all.sort();
            assert!(all.into_iter().eq((0..STYLES).flat_map(items)));
        }
    });
}
