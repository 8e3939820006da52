//! The user's tasks.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use entente::Node;
use entente_core::NodeId;
use entente_core::wait::{After, Answer, oneshot};

use super::Cluster;
use super::executor::{LocalTask, Owner};

/// Makes the task that each process runs.
pub(super) type Service = Rc<dyn Fn(Node) -> LocalTask>;

/// A future of a task's result, or of `None` if its process ended first. Dropping it lets the task run on.
#[derive(Debug)]
pub struct Task<T>(Answer<T>);

impl<T> Future for Task<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        Pin::new(&mut self.0).poll(cx)
    }
}

/// Tasks. None has to be `Send`, so they can share an `Rc<RefCell<..>>`. A panic in any of them fails the run.
impl Cluster {
    /// Runs `task` in the process of a node, which it is handed. It pauses with the node, and is dropped when the
    /// process ends. If the node is down it never runs.
    pub fn spawn<T: 'static>(
        &self,
        id: impl Into<NodeId>,
        task: impl AsyncFnOnce(Node) -> T + 'static,
    ) -> Task<T> {
        match self.machine(self.known(id), |installed| installed.process.zip(installed.node.clone())) {
            Some((process, node)) => self.spawn_for(Owner::User(process), async move { task(node).await }),
            None => Task(oneshot().1),
        }
    }

    /// Runs `service` on every node, member or client, as [`spawn`](Self::spawn) would: on those that are running, and from now on
    /// whenever one starts.
    pub fn serve(&self, service: impl AsyncFn(Node) + 'static) {
        let service = Rc::new(service);
        let service: Service = Rc::new(move |node| {
            let service = service.clone();
            Box::pin(async move { service(node).await })
        });
        self.ids().into_iter().for_each(|id| self.start_service(id, &service));
        self.0.services.borrow_mut().push(service);
    }

    /// Runs `task` on no machine, so that no fault strikes it. It is dropped when the run ends.
    pub fn spawn_outside<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> Task<T> {
        self.spawn_for(Owner::Test, task)
    }

    pub(super) fn start_service(&self, id: NodeId, service: &Service) {
        let service = service.clone();
        self.spawn(id, async move |node| service(node).await);
    }

    pub(super) fn spawn_for<T: 'static>(
        &self,
        owner: Owner,
        task: impl Future<Output = T> + 'static,
    ) -> Task<T> {
        let (reply, answer) = oneshot();
        self.0.executor.spawn(owner, Box::pin(async move { _ = reply.send(task.await, &mut After::new()) }));
        Task(answer)
    }
}
