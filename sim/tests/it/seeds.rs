//! A failure says which seed replays it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use entente_sim::{Violation, seeds};

#[test]
fn a_violation_or_a_panic_names_its_seed() {
    // If other seeds are asked for, the first of them fails.
    let by_default = ["ENTENTE_SEED", "ENTENTE_SEEDS"].iter().all(|name| std::env::var_os(name).is_none());
    for (panics, what) in [(false, "two holders"), (true, "it panicked: planted")] {
        let tried = Cell::new(None);
        let test = |seed| {
            tried.set(Some(seed));
            match seed {
                _ if seed < 7 && by_default => Ok(()),
                _ if panics => panic!("planted"),
                _ => Err(Violation::new(what)),
            }
        };
        let failure = catch_unwind(AssertUnwindSafe(|| seeds(10, test))).unwrap_err();
        let expected = format!("{what}\nreplay it with ENTENTE_SEED={},", tried.get().unwrap());
        assert!(failure.downcast::<String>().unwrap().starts_with(&expected));
    }
}
