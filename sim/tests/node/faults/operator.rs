//! An operator who changes the members, one change at a time, and who trusts what the cluster answers.

use std::rc::Rc;
use std::time::Duration;

use entente::election::AnyElection;
use entente::{Error, Node, NodeId};
use entente_sim::{Machine, Rng, Violation, rng, sleep};

use crate::plan::{LEASE, Newcomer, Role, Step};
use crate::scenario::Scenario;

/// The id of the first node that the operator adds.
const FIRST_NEWCOMER: u64 = 20;

pub(crate) struct Operator {
    pub(super) scenario: Rc<Scenario>,
    pub(super) rng: Rng,
    /// The machines of an earlier cluster.
    pub(super) old_machines: Vec<(NodeId, Machine)>,
    /// The machines of the nodes that have been removed from this one.
    pub(super) removed: Vec<(NodeId, Machine)>,
    next_id: u64,
    has_changed_voters: bool,
}

/// A node to give a vote to, and a node to remove.
type Change = (Option<NodeId>, Option<NodeId>);

impl Operator {
    pub(crate) fn new(scenario: Rc<Scenario>, old_machines: Vec<(NodeId, Machine)>) -> Self {
        let (removed, has_changed_voters) = Default::default();
        Self { scenario, rng: rng(), old_machines, removed, next_id: FIRST_NEWCOMER, has_changed_voters }
    }

    /// Takes each step of the plan that the cluster is in a state for.
    pub(crate) async fn follow_plan(mut self) -> Result<(), Violation> {
        for step in self.scenario.plan.steps.clone() {
            let longest = self.rng.pick(&[Duration::ZERO, 2 * LEASE]);
            sleep(self.rng.span(Duration::ZERO..=longest)).await;
            self.scenario.cluster.trace(format_args!("the operator's next step is {step:?}"));
            let mut spare = self.scenario.members(|role| role.votes);
            let voters = spare.len();
            spare.retain(|id| !self.scenario.plan.data_nodes.contains(id));
            // Founders go first, so that two or three changes replace a majority.
            let (oldest, any) = (spare.first().copied(), (!spare.is_empty()).then(|| self.rng.pick(&spare)));
            match (step, any) {
                (Step::AddVoter(newcomer), _) => self.promote(newcomer, None).await?,
                (Step::ReplaceVoter(newcomer), Some(_)) => self.promote(newcomer, oldest).await?,
                (Step::RemoveVoter, Some(id)) if voters > 3 => self.make((None, Some(id))).await?,
                (Step::WipeVoter, Some(id)) if voters >= 3 => self.wipe(id).await?,
                (Step::JoinWithOtherSettings, _) => self.join_with_other_settings()?,
                (Step::Readmit, _) => self.readmit().await?,
                (Step::Start(intruder), _) => self.let_intrude(intruder).await?,
                _ => {}
            }
        }
        Ok(())
    }

    fn new_id(&mut self) -> NodeId {
        self.next_id += 1;
        NodeId(self.next_id - 1)
    }

    /// Starts a new node and asks for a vote for it, perhaps in place of `old`.
    async fn promote(&mut self, newcomer: Newcomer, old: Option<NodeId>) -> Result<(), Violation> {
        let (scenario, id) = (self.scenario.clone(), self.new_id());
        let fit = Role { votes: false, ..scenario.voter() };
        let role = match newcomer {
            Newcomer::Fit => fit,
            Newcomer::WithoutCopy => Role { has_copy: false, ..fit },
            Newcomer::WithoutDisk => Role { has_disk: false, ..fit },
        };
        scenario.enrol(id, role, scenario.joiner(role));
        scenario.cluster.start(id)?;
        if role == fit {
            return self.make((Some(id), old)).await;
        }
        scenario.until_in_service(&[id]).await?;
        let asked = self.rng.pick(&scenario.members(|_| true));
        let answer = scenario.cluster.spawn(asked, async move |node| request(&node, (Some(id), old)).await);
        match scenario.in_time("a change of members gets no answer", answer).await? {
            Some(Ok(())) => {
                Err(scenario.violation(format_args!("node {id} was given a vote, though it is {role:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Asks any members for a change until one says that it is made, and then destroys the node that it removes.
    async fn make(&mut self, (new, old): Change) -> Result<(), Violation> {
        let (scenario, members) = (self.scenario.clone(), self.scenario.members(|_| true));
        let cluster = scenario.cluster.clone();
        let ask = async move |node: Node| {
            let answer = request(&node, (new, old)).await;
            cluster.trace(format_args!("adding {new:?} and removing {old:?}: {answer:?}"));
            answer.ok()
        };
        scenario
            .in_time(&format!("{new:?} is not added, or {old:?} not removed"), scenario.on_any(&members, ask))
            .await?;
        self.has_changed_voters = true;
        scenario.members.borrow_mut().extend(new.map(|id| (id, scenario.voter())));
        if let Some(id) = old {
            self.removed.push((id, scenario.take_away(id).1));
            scenario.ledger.borrow_mut().lost_storage(id);
        }
        Ok(())
    }

    fn join_with_other_settings(&mut self) -> Result<(), Violation> {
        let (id, role) =
            (self.new_id(), Role { votes: false, has_disk: self.rng.chance(0.5), ..self.scenario.voter() });
        let (lease, election) = (LEASE * self.rng.pick(&[1, 50]) / 10, self.rng.pick(AnyElection::NAMES));
        let machine = self.scenario.joiner(role);
        let machine =
            machine.configure(move |it| it.lease(lease).election(election.parse::<AnyElection>().unwrap()));
        self.scenario.enrol(id, role, machine);
        Ok(self.scenario.cluster.start(id).map(drop)?)
    }

    async fn readmit(&mut self) -> Result<(), Violation> {
        let (Some((id, _)), scenario) = (self.removed.pop(), self.scenario.clone()) else { return Ok(()) };
        let members = scenario.members(|_| true);
        let readmitted = scenario.on_any(&members, async move |node| node.readmit_async(id).await.ok());
        scenario.in_time(&format!("node {id} is not readmitted"), readmitted).await?;
        let role = Role { votes: false, ..scenario.voter() };
        scenario.enrol(id, role, scenario.joiner(role));
        scenario.cluster.start(id)?;
        self.make((Some(id), None)).await
    }

    /// Gives a voter an empty disk, and waits until it has its votes again.
    async fn wipe(&mut self, id: NodeId) -> Result<(), Violation> {
        let scenario = &self.scenario;
        let (role, _) = scenario.take_away(id);
        scenario.ledger.borrow_mut().lost_storage(id);
        scenario.enrol(
            id,
            role,
            if self.has_changed_voters { scenario.joiner(role) } else { scenario.founder() },
        );
        let longest = self.rng.pick(&[Duration::ZERO, 2 * LEASE]);
        sleep(self.rng.span(Duration::ZERO..=longest)).await;
        // It fails if the random faults have filled the new disk, and they then start it themselves.
        _ = scenario.cluster.start(id);
        scenario.until_in_service(&[id]).await
    }
}

async fn request(node: &Node, change: Change) -> Result<(), Error> {
    match change {
        (Some(new), Some(old)) => node.replace_voter_async(old, new).await,
        (Some(new), None) => node.add_voter_async(new).await,
        (None, Some(old)) => node.remove_node_async(old).await,
        (None, None) => Ok(()),
    }
}
