//! Five dining philosophers under each strategy, with their meals and aborts side by side.
//!
//! `cargo run --release -p entente-deadlock --example philosophers`

use std::thread;
use std::time::{Duration, Instant};

use entente_deadlock::banker::Banker;
use entente_deadlock::sync::{Domain, Label, Mutex, Owner};
use entente_deadlock::{Error, Policy};

const SEATS: usize = 5;
const DINNER: Duration = Duration::from_millis(400);

/// Gives the neighbours time to reach for a fork.
fn pause() {
    thread::yield_now();
}

fn forks(policy: Policy, ranked: bool) -> [Mutex<()>; SEATS] {
    let domain = Domain::new(policy);
    std::array::from_fn(|fork| {
        let label = Label::new(format!("fork {fork}")).domain(&domain);
        Mutex::new(if ranked { label.rank(fork as u64) } else { label }, ())
    })
}

fn one_then_the_other(philosopher: &Owner, first: &Mutex<()>, second: &Mutex<()>) -> Result<(), Error> {
    let _first = philosopher.lock(first).wait()?;
    pause();
    let _second = philosopher.lock(second).wait()?;
    Ok(())
}

/// Has everyone `eat` with their left and right forks until time is up. Returns the number of aborts.
fn dine(strategy: &str, eat: impl Fn(&Owner, usize, usize) -> Result<(), Error> + Sync) -> u64 {
    let start = Instant::now();
    let philosopher = |seat: usize| {
        let (mut meals, mut aborts) = (0u64, 0u64);
        while meals == 0 || start.elapsed() < DINNER {
            // One owner for all the tries at one meal, so that it keeps its age.
            let owner = Owner::new(format!("philosopher {seat}"));
            while let Err(error) = eat(&owner, seat, (seat + 1) % SEATS) {
                assert!(error.is_abort(), "{error}");
                aborts += 1;
                pause();
            }
            meals += 1;
        }
        (meals, aborts)
    };
    let seats: [(u64, u64); SEATS] = thread::scope(|scope| {
        std::array::from_fn(|seat| scope.spawn(move || philosopher(seat))).map(|seat| seat.join().unwrap())
    });
    let (meals, aborts) = seats.iter().fold((0, 0), |sum, seat| (sum.0 + seat.0, sum.1 + seat.1));
    let fewest = seats.iter().map(|seat| seat.0).min().unwrap_or(0);
    println!(
        "{strategy:<18}{:>10.0}{:>16.3}{:>16.1}%",
        meals as f64 / start.elapsed().as_secs_f64(),
        aborts as f64 / meals as f64,
        100.0 * fewest as f64 / meals as f64,
    );
    aborts
}

fn main() {
    println!("{:<18}{:>10}{:>16}{:>17}", "strategy", "meals/s", "aborts per meal", "smallest share");
    for (strategy, policy) in [
        ("detect", Policy::default()),
        ("wound-wait", Policy::WoundWait),
        ("wait-die", Policy::WaitDie),
        ("no-wait", Policy::NoWait),
    ] {
        let forks = forks(policy, false);
        dine(strategy, |owner, left, right| one_then_the_other(owner, &forks[left], &forks[right]));
    }

    let ranked = forks(Policy::default(), true);
    let mut aborts = dine("ranked forks", |owner, left, right| {
        one_then_the_other(owner, &ranked[left.min(right)], &ranked[left.max(right)])
    });

    let plain = forks(Policy::default(), false);
    aborts += dine("both at once", |owner, left, right| {
        owner.lock((&plain[left], &plain[right])).wait().map(|_forks| pause())
    });

    let bank = Banker::new((0..SEATS).map(|fork| (fork, 1)));
    aborts += dine("banker", |_, left, right| {
        let client = bank.client([(left, 1), (right, 1)])?;
        let _left = client.request([(left, 1)]).wait()?;
        pause();
        client.request([(right, 1)]).wait().map(drop)
    });
    assert_eq!(aborts, 0, "the last three strategies never abort");
}
