//! Who should hold which shards. Every process works that out for itself, from what all of them hold.
//!
//! Each keeps as much as its share allows, so no plan that ends evenly moves fewer. What is left over is dealt out in
//! order. Any step along the plan leaves the rest of it the same, so those who see the steps at different times agree.
//! The plan is only advice: it is each shard's lock that keeps two from holding it.

/// The shards that each process should hold, given those that it holds. The oldest process comes first.
pub(super) fn plan(count: u32, held: &[&[u32]]) -> Vec<Vec<u32>> {
    let Some(least) = (count as usize).checked_div(held.len()) else { return Vec::new() };
    // Some have one more than the others. Those who have more already come first for that.
    let mut ranking = Vec::from_iter(0..held.len());
    ranking.sort_by_key(|process| held[*process].len() <= least);
    let mut shares = vec![least; held.len()];
    ranking.iter().take(count as usize % held.len()).for_each(|process| shares[*process] += 1);

    let mut plan =
        Vec::from_iter(held.iter().zip(&shares).map(|(held, share)| held[..held.len().min(*share)].to_vec()));
    let mut is_kept = vec![false; count as usize];
    plan.iter().flatten().for_each(|shard| is_kept[*shard as usize] = true);
    let mut left_over = (0..count).filter(|shard| !is_kept[*shard as usize]);
    for (shards, share) in plan.iter_mut().zip(shares) {
        shards.extend(left_over.by_ref().take(share - shards.len()));
    }
    plan
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use entente_sim::Rng;

    use super::*;

    fn plan_of(count: u32, held: &[BTreeSet<u32>]) -> Vec<BTreeSet<u32>> {
        let held = Vec::from_iter(held.iter().map(|held| Vec::from_iter(held.iter().copied())));
        let plan = plan(count, &Vec::from_iter(held.iter().map(Vec::as_slice)));
        plan.into_iter().map(BTreeSet::from_iter).collect()
    }

    #[test]
    fn a_plan_is_even_moves_the_fewest_and_stays_the_same_while_it_is_carried_out() {
        for seed in 0..2000 {
            let rng = &mut Rng::new(seed);
            let (count, processes) = (rng.number(1..=40) as u32, rng.number(1..=9) as usize);
            // Some processes are new, and some shards have no holder.
            let (mut held, holders) = (vec![BTreeSet::new(); processes], rng.number(0..=processes as u64));
            for shard in 0..count {
                held.get_mut(rng.number(0..=holders) as usize).map(|held| held.insert(shard));
            }
            rng.shuffle(&mut held);
            let plan = plan_of(count, &held);
            assert!(
                BTreeSet::from_iter(plan.iter().flatten().copied()).into_iter().eq(0..count),
                "seed {seed}"
            );
            let (least, larger) = (count as usize / processes, count as usize % processes);
            assert!(plan.iter().all(|its| its.len() - least <= 1), "seed {seed}");
            assert_eq!(plan.iter().map(BTreeSet::len).sum::<usize>(), count as usize, "seed {seed}");

            let kept: usize =
                plan.iter().zip(&held).map(|(plan, held)| plan.intersection(held).count()).sum();
            let with_more = held.iter().filter(|held| held.len() > least).count();
            let most_kept =
                held.iter().map(|held| held.len().min(least)).sum::<usize>() + with_more.min(larger);
            assert_eq!(kept, most_kept, "seed {seed}");

            while held != plan {
                let (process, shard) = (
                    rng.number(0..=processes as u64 - 1) as usize,
                    rng.number(0..=u64::from(count) - 1) as u32,
                );
                if !plan[process].contains(&shard) {
                    held[process].remove(&shard);
                } else if !held.iter().any(|held| held.contains(&shard)) {
                    held[process].insert(shard);
                    assert_eq!(plan_of(count, &held), plan, "seed {seed}");
                }
            }
        }
    }
}
