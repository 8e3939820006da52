//! Messages and forced writes, against the textbook.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use entente::Concurrency;
use entente_sim::{Violation, sleep};
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::scene::{Op, SCHEDULERS, Scene, TIMEOUT, script};

/// It coordinates, and is none of the sites.
const COORDINATOR: u64 = 9;

/// Counts the messages of two-phase commit that nodes trace as they receive them, but for pings and reads.
#[derive(Clone, Default)]
struct Messages(Arc<AtomicU64>);

impl<S: Subscriber> Layer<S> for Messages {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            let text = format!("{value:?}");
            let is_other = ["Commit(Ping", "Commit(Pong", "then: Reply", "reply: Value"]
                .iter()
                .any(|it| text.contains(it));
            self.0.fetch_add((text.starts_with("Commit(") && !is_other).into(), Ordering::Relaxed);
        });
    }
}

/// The messages and forced writes of a plan. It is run twice, since a coordinator's first commit of a kind
/// costs one write more.
async fn cost(scene: &Scene, messages: &Messages, plan: &[Op]) -> (u64, u64) {
    let mut cost = (0, 0);
    for _ in 0..2 {
        let before = (messages.0.load(Ordering::Relaxed), scene.syncs());
        let result = scene.ended(scene.begin(COORDINATOR, plan)).await;
        assert_eq!(result.is_ok(), !matches!(plan.last(), Some(Op::Abort)), "{result:?}");
        sleep(TIMEOUT).await;
        cost = (messages.0.load(Ordering::Relaxed) - before.0, scene.syncs() - before.1);
    }
    cost
}

fn writers(count: u64) -> Vec<Op> {
    (1..=count).map(|node| Op::Update((node, 0))).collect()
}

async fn check_costs(scene: Scene, messages: Messages) -> Result<(), Violation> {
    sleep(4 * TIMEOUT).await;
    let cost = async |plan: &[Op]| cost(&scene, &messages, plan).await;
    for n in [2, 3, 5, 8] {
        assert_eq!(cost(&writers(n)).await, (4 * n, 2 * n + 1), "{n} writers");
    }
    let readers = [Op::Read((3, 0)), Op::Read((4, 0))];
    assert_eq!(cost(&[&writers(2)[..], &readers].concat()).await, (8 + 4, 5), "two writers and two readers");
    assert_eq!(cost(&readers).await, (4, 0), "two readers");
    assert_eq!(cost(&writers(1)).await, (2, 1), "one writer, in one phase");
    assert_eq!(cost(&[writers(3), vec![Op::Abort]].concat()).await, (3, 0), "an abort at three sites");
    scene.verdict().await.map(drop)
}

#[test]
fn each_kind_of_commit_costs_the_messages_and_writes_of_the_textbook() {
    let messages = Messages::default();
    // While there is only one subscriber, `tracing` lets the first thread that reaches an event decide for all
    // whether it is wanted. That may be another test's, which has no subscriber.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _counting = tracing::subscriber::set_default(tracing_subscriber::registry().with(messages.clone()));
    for concurrency in SCHEDULERS {
        let messages = messages.clone();
        let test = async move |scene| check_costs(scene, messages.clone()).await;
        script(1, COORDINATOR, move |builder| builder.concurrency(concurrency), test);
    }
}

#[test]
fn concurrent_commits_share_their_syncs() {
    script(
        1,
        3,
        |builder| builder.concurrency(Concurrency::Optimistic),
        async |scene| {
            let before = scene.syncs();
            (0..100).for_each(|_| _ = scene.begin(3, &[Op::Sign(1), Op::Sign(2)]));
            sleep(TIMEOUT).await;
            assert_eq!(scene.verdict().await?.len(), 100);
            assert!(scene.syncs() - before < 50, "{} syncs, for 500 forced records", scene.syncs() - before);
            Ok(())
        },
    );
}
