//! The banker, against a search of every order in which clients could finish.

use std::task::Poll;

use entente_deadlock::Error;
use entente_deadlock::banker::Banker;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{ended, poll, waiting};

const STOCK: [u64; 3] = [6, 4, 3];
const CLIENTS: usize = 4;

type Amounts = [u64; 3];

fn named(amounts: Amounts) -> impl Iterator<Item = (usize, u64)> {
    amounts.into_iter().enumerate()
}

/// Whether the clients, as (claim, held), can finish in some order.
fn is_safe(clients: &[(Amounts, Amounts)]) -> bool {
    let lent = |kind: usize| clients.iter().map(|(_, held)| held[kind]).sum::<u64>();
    clients.is_empty()
        || clients.iter().enumerate().any(|(at, (claim, held))| {
            (0..3).all(|kind| lent(kind) + claim[kind] - held[kind] <= STOCK[kind])
                && is_safe(&[&clients[..at], &clients[at + 1..]].concat())
        })
}

fn claims() -> impl Strategy<Value = Vec<Amounts>> {
    vec(STOCK.map(|units| 0..=units), CLIENTS)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn grants_exactly_the_safe_states(
        claims in claims(),
        steps in vec((0..CLIENTS, 0..4, [0..3u64, 0..2u64, 0..2u64]), 0..60),
    ) {
        let bank = Banker::new(named(STOCK));
        let clients: Vec<_> = claims.iter().map(|&claim| bank.client(named(claim)).unwrap()).collect();
        let mut loans: [Vec<(Amounts, _)>; CLIENTS] = Default::default();
        for (who, action, amounts) in steps {
            if action == 0 {
                loans[who].pop();
                continue;
            }
            loans[who].push((amounts, clients[who].request(named(amounts)).try_now()));
            let held = |at: usize| [0, 1, 2].map(|kind| loans[at].iter().map(|loan| loan.0[kind]).sum());
            let after: Vec<_> = (0..CLIENTS).map(|at| (claims[at], held(at))).collect();
            let within_claim = (0..3).all(|kind| after[who].1[kind] <= claims[who][kind]);
            match loans[who].pop_if(|(_, outcome)| outcome.is_err()) {
                None => prop_assert!(within_claim && is_safe(&after)),
                Some((_, Err(Error::Busy))) => prop_assert!(within_claim && !is_safe(&after)),
                Some((_, other)) => assert!(!within_claim && matches!(other, Err(Error::TooMany { .. }))),
            }
        }
    }

    #[test]
    fn clients_that_take_their_claims_bit_by_bit_all_finish(claims in claims(), turns in vec(0..CLIENTS, 0..60)) {
        let bank = Banker::new(named(STOCK));
        let clients: Vec<_> = claims.iter().map(|&claim| bank.client(named(claim)).unwrap()).collect();
        let mut jobs: Vec<(Vec<_>, Vec<_>)> = (0..CLIENTS)
            .map(|at| {
                let units = named(claims[at]).flat_map(|(kind, units)| (0..units).map(move |_| [(kind, 1)]));
                let mut requests: Vec<_> = units.map(|unit| clients[at].request(unit)).collect();
                requests[..].rotate_left(claims[at][0] as usize * (at % 2));
                (requests, Vec::new())
            })
            .collect();
        for who in turns.into_iter().chain((0..CLIENTS).cycle().take(CLIENTS * 120)) {
            let (requests, loans) = &mut jobs[who];
            match requests.last_mut().map(poll) {
                None => loans.clear(),
                Some(Poll::Pending) => {}
                Some(Poll::Ready(loan)) => loans.push((requests.pop().is_some(), loan.unwrap())),
            }
        }
        prop_assert!(jobs.iter().all(|(requests, _)| requests.is_empty()));
    }
}

#[test]
fn a_claim_that_can_never_be_met_is_refused_at_once() {
    let bank = Banker::new([("tapes", 2)]);
    let refusal = |claim: &[(&'static str, u64)]| bank.client(claim.to_vec()).unwrap_err().to_string();
    assert_eq!(
        refusal(&[("tapes", 2), ("tapes", 1)]),
        r#"3 units of "tapes" can never be granted: the limit is 2"#
    );
    assert_eq!(refusal(&[("disks", 1)]), r#"1 units of "disks" can never be granted: the limit is 0"#);
}

#[test]
fn a_large_request_is_not_starved_by_small_ones() {
    let bank = Banker::new([("tapes", 3), ("disks", 1)]);
    let [large, early, late] = [3, 2, 1].map(|units| bank.client([("tapes", units)]).unwrap());
    let first = ended(early.request([("tapes", 1)]));
    let all = waiting(large.request([("tapes", 3)]));
    let newcomer = waiting(late.request([("tapes", 1)]));
    assert!(ended(bank.client([("disks", 1)]).unwrap().request([("disks", 1)])).is_ok());
    // The client that holds something must overtake the queue, or nobody would ever finish.
    drop((ended(early.request([("tapes", 1)])).unwrap(), first));
    let newcomer = waiting(newcomer);
    drop(ended(all).unwrap());
    assert!(ended(newcomer).is_ok());
}

#[test]
fn dropped_requests_and_clients_hold_nobody_up() {
    let bank = Banker::new([("tapes", 2)]);
    let [ann, bob, cat, dan] = [(); 4].map(|()| bank.client([("tapes", 2)]).unwrap());
    let _kept = ended(ann.request([("tapes", 1)]));
    let [cancelled, granted, last] = [&bob, &cat, &dan].map(|client| waiting(client.request([("tapes", 1)])));
    drop(cancelled);
    drop(ann);
    let last = waiting(last);
    drop(granted);
    assert!(ended(last).is_ok());
    drop(waiting(bob.request([("tapes", 2)])));
}
