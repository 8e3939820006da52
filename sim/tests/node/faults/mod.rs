//! The faults that need an operator, or a check of their own. The simulator brings the random ones.

mod drills;
mod forcing;
mod interventions;
mod intruders;
mod operator;

pub(crate) use self::drills::drill;
pub(crate) use self::forcing::attend_to_orphans;
pub(crate) use self::interventions::intervene;
pub(crate) use self::intruders::intrude;
pub(crate) use self::operator::Operator;
