//! A store's log that rests on one checkpoint and ends within another.

#![no_main]

use std::sync::LazyLock;

use entente_fuzz::store::{check, samples};
use entente_fuzz::{Records, Script};

static SAMPLES: LazyLock<[Records; 3]> = LazyLock::new(|| samples(true));

libfuzzer_sys::fuzz_target!(|input: &[u8]| check(&*SAMPLES, &mut Script(input)));
