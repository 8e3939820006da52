//! A run under faults, and then one that must make progress.

use std::time::Duration;

use entente_core::{NodeId, Protocol};

use crate::nemesis::Nemesis;
use crate::{Faults, Happening, Sim, Violation, Weather};

/// The users of a protocol, and the judge of what it tells them.
pub trait Workload<P: Protocol> {
    /// Makes requests of nodes that are [awake](Sim::is_awake), and says how soon to be called again.
    fn act(&mut self, sim: &mut Sim<P>) -> Duration;

    /// Judges a happening, at the simulated moment at which it happened.
    fn observe(
        &mut self,
        sim: &mut Sim<P>,
        node: NodeId,
        happening: Happening<P::Event>,
    ) -> Result<(), Violation>;

    /// Whether the protocol's promises would still stand if this node lost its storage now.
    fn may_wipe(&self, _node: NodeId) -> bool {
        false
    }

    /// Is told that every fault has been mended, and that no more will come.
    fn healed(&mut self, _sim: &mut Sim<P>) {}

    /// What it is still waiting for, if anything. It is asked after each `act` once all is healed.
    fn unfinished(&mut self, sim: &Sim<P>) -> Option<String>;
}

/// Starts the nodes and runs `workload` under random `faults`. Then it mends everything, and runs on
/// until the workload is finished.
///
/// It fails with the workload's first violation, or if the workload doesn't finish in time.
pub fn torture<P: Protocol>(
    sim: &mut Sim<P>,
    workload: &mut impl Workload<P>,
    faults: &Faults,
) -> Result<(), Violation> {
    let mut nemesis = Some(Nemesis::new(faults, sim));
    let (mut acts_at, heals_at) = (sim.now(), sim.now() + faults.span);
    sim.start_all();
    loop {
        observe(sim, workload)?;
        if sim.now() >= acts_at {
            acts_at = sim.now() + workload.act(sim);
            observe(sim, workload)?;
            if nemesis.is_none() {
                let Some(missing) = workload.unfinished(sim) else { return Ok(()) };
                crate::demand!(
                    sim.now() < heals_at + faults.patience,
                    "{:?} after healing: {missing}",
                    faults.patience
                );
            }
        }
        if nemesis.take_if(|_| sim.now() >= heals_at).is_some() {
            sim.set_weather(Weather::calm());
            sim.heal();
            for id in sim.ids() {
                sim.stall_disk(id, Duration::ZERO);
                sim.resume(id);
                sim.start(id);
            }
            observe(sim, workload)?;
            workload.healed(sim);
        }
        if let Some(nemesis) = &mut nemesis {
            nemesis.act(sim, |id| workload.may_wipe(id));
        }
        observe(sim, workload)?;
        sim.step(nemesis.as_ref().map_or(acts_at, |nemesis| nemesis.due().min(acts_at).min(heals_at)));
    }
}

fn observe<P: Protocol>(sim: &mut Sim<P>, workload: &mut impl Workload<P>) -> Result<(), Violation> {
    while let Some((node, happening)) = sim.next_happening() {
        let judged = workload.observe(sim, node, happening);
        judged.map_err(|violation| Violation::new(format!("at {:?}: {violation}", sim.now())))?;
    }
    Ok(())
}
