//! The wait-for graph: an edge from each waiting owner to each owner that it waits for.
//!
//! An owner can go on only when all that it waits for have released, so it is deadlocked exactly when it
//! reaches a cycle. A graph without a cycle can gain one only through the edges just added, so one
//! search from the new waiter is enough, and it visits only what that waiter reaches. If nobody waits
//! for the waiter, no cycle can pass through it and there is no search at all.

#![expect(clippy::disallowed_types, reason = "the index is looked up and never iterated")]

use std::collections::HashMap;
use std::hash::Hash;

use crate::{Deadlock, Standing, Victim, Wait};

/// Who waits for whom, for a lock manager that has its own modes and queues.
///
/// Tell it each time that an owner starts to wait, stops, or comes to wait for others than before. An
/// owner waits for the holders that it conflicts with, and for those queued ahead that it may not
/// pass. An owner may have several waits, one per resource.
///
/// ```
/// use entente_deadlock::WaitForGraph;
///
/// let mut graph = WaitForGraph::new();
/// assert!(graph.wait("ann", "printer", ["bob"]).is_none());
/// let deadlock = graph.wait("bob", "scanner", ["ann"]).unwrap();
/// assert_eq!(deadlock.waits().len(), 2);
/// graph.stop_waiting(deadlock.victim(), &"scanner");
/// ```
#[derive(Clone, Debug)]
pub struct WaitForGraph<O, R> {
    index: HashMap<O, usize>,
    vertices: Vec<Vertex<O, R>>,
    /// The slots of `vertices` that can be used again.
    vacant: Vec<usize>,
    /// Emptied edge lists, kept so that a wait in the steady state allocates nothing.
    spare: Vec<Vec<usize>>,
    frontier: Vec<usize>,
    searches: u64,
}

#[derive(Clone, Debug)]
struct Vertex<O, R> {
    owner: O,
    /// Each resource that it waits on, with the vertices of its blockers.
    waits: Vec<(R, Vec<usize>)>,
    /// How many edges lead to it.
    incoming: usize,
    /// The number of the last search that reached it.
    seen: u64,
    /// The vertex, and the wait of that vertex, from which that search came.
    via: (usize, usize),
}

impl<O, R> Default for WaitForGraph<O, R> {
    fn default() -> Self {
        Self {
            index: HashMap::new(),
            vertices: Vec::new(),
            vacant: Vec::new(),
            spare: Vec::new(),
            frontier: Vec::new(),
            searches: 0,
        }
    }
}

impl<O: Clone + Eq + Hash, R: Clone + Eq> WaitForGraph<O, R> {
    /// A graph in which nobody waits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records that `owner` waits on `resource` for all of `blockers`, in place of its earlier wait
    /// on that resource. Returns a shortest cycle through `owner`, with `owner` as its victim. The
    /// wait is recorded either way.
    ///
    /// An owner never blocks itself: if it is among the blockers, as when it upgrades, it is skipped.
    pub fn wait(
        &mut self,
        owner: O,
        resource: R,
        blockers: impl IntoIterator<Item = O>,
    ) -> Option<Deadlock<O, R>> {
        let from = self.record(owner, resource, blockers);
        self.search(from, |_| false)
    }

    /// Like [`wait`](Self::wait), but never searches. Use it when a wait has only lost blockers, or when
    /// the new ones wait for nothing.
    pub fn set_wait(&mut self, owner: O, resource: R, blockers: impl IntoIterator<Item = O>) {
        self.record(owner, resource, blockers);
    }

    /// Ends the wait of `owner` on `resource`, if there is one.
    pub fn stop_waiting(&mut self, owner: &O, resource: &R) {
        let Some(&from) = self.index.get(owner) else { return };
        let waits = &mut self.vertices[from].waits;
        if let Some(at) = waits.iter().position(|(r, _)| r == resource) {
            let (_, edges) = waits.swap_remove(at);
            self.unlink(edges);
            self.free_if_unused(from);
        }
    }

    /// Ends every wait of `owner`. The edges of those that wait for it remain.
    pub fn stop_all(&mut self, owner: &O) {
        let Some(&from) = self.index.get(owner) else { return };
        while let Some((_, edges)) = self.vertices[from].waits.pop() {
            self.unlink(edges);
        }
        self.free_if_unused(from);
    }

    /// Whether nobody waits.
    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// Breaks every cycle through `owner`, and returns one report for each victim, whose waits are ended.
    ///
    /// One wait can close several cycles. No victim is needless: each lies on a cycle that has no other.
    pub fn resolve(
        &mut self,
        owner: &O,
        victim: Victim,
        standing: impl FnMut(&O) -> Standing,
    ) -> Vec<Deadlock<O, R>>
    where
        O: Ord,
    {
        let Some(&from) = self.index.get(owner) else { return Vec::new() };
        let found = victim.break_all(standing, |victims| self.search(from, |owner| victims.contains(owner)));
        for deadlock in &found {
            self.stop_all(deadlock.victim());
        }
        found
    }

    fn record(&mut self, owner: O, resource: R, blockers: impl IntoIterator<Item = O>) -> usize {
        let from = self.vertex(owner);
        let mut edges = self.spare.pop().unwrap_or_default();
        for blocker in blockers {
            let to = self.vertex(blocker);
            if to != from {
                self.vertices[to].incoming += 1;
                edges.push(to);
            }
        }
        let waits = &mut self.vertices[from].waits;
        match waits.iter_mut().find(|(r, _)| *r == resource) {
            Some((_, old)) => {
                let old = std::mem::replace(old, edges);
                self.unlink(old);
            }
            None => waits.push((resource, edges)),
        }
        from
    }

    fn vertex(&mut self, owner: O) -> usize {
        *self.index.entry(owner).or_insert_with_key(|owner| {
            let owner = owner.clone();
            if let Some(at) = self.vacant.pop() {
                self.vertices[at].owner = owner;
                return at;
            }
            let vertex = Vertex { owner, waits: Vec::new(), incoming: 0, seen: 0, via: (0, 0) };
            self.vertices.push(vertex);
            self.vertices.len() - 1
        })
    }

    fn unlink(&mut self, mut edges: Vec<usize>) {
        for to in edges.drain(..) {
            self.vertices[to].incoming -= 1;
            self.free_if_unused(to);
        }
        self.spare.push(edges);
    }

    /// Frees a vertex that has no waits and no incoming edges.
    fn free_if_unused(&mut self, at: usize) {
        let vertex = &self.vertices[at];
        if vertex.incoming == 0 && vertex.waits.is_empty() {
            self.index.remove(&vertex.owner);
            self.vacant.push(at);
        }
    }

    /// Finds a cycle through `start` that avoids the victims chosen so far. It goes breadth first, so the
    /// cycle is a shortest one and a long chain can't overflow the stack.
    fn search(&mut self, start: usize, is_victim: impl Fn(&O) -> bool) -> Option<Deadlock<O, R>> {
        if self.vertices[start].incoming == 0 || is_victim(&self.vertices[start].owner) {
            return None;
        }
        self.searches += 1;
        self.frontier.clear();
        self.frontier.push(start);
        let mut next = 0;
        while let Some(&from) = self.frontier.get(next) {
            next += 1;
            for wait in 0..self.vertices[from].waits.len() {
                for edge in 0..self.vertices[from].waits[wait].1.len() {
                    let to = self.vertices[from].waits[wait].1[edge];
                    let vertex = &mut self.vertices[to];
                    if vertex.seen == self.searches || is_victim(&vertex.owner) {
                        continue;
                    }
                    (vertex.seen, vertex.via) = (self.searches, (from, wait));
                    if to == start {
                        return self.retrace(start);
                    }
                    self.frontier.push(to);
                }
            }
        }
        None
    }

    fn retrace(&self, start: usize) -> Option<Deadlock<O, R>> {
        let (mut waits, mut at) = (Vec::new(), start);
        while waits.is_empty() || at != start {
            let (from, wait) = self.vertices[at].via;
            let vertex = &self.vertices[from];
            waits.push(Wait::new(vertex.owner.clone(), vertex.waits[wait].0.clone()));
            at = from;
        }
        waits.reverse();
        Deadlock::new(waits)
    }
}
