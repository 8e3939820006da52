//! A store's log, from its first record.

#![no_main]

use std::sync::LazyLock;

use entente_fuzz::store::{check, samples};
use entente_fuzz::{Records, Script};

static SAMPLES: LazyLock<[Records; 3]> = LazyLock::new(|| samples(false));

libfuzzer_sys::fuzz_target!(|input: &[u8]| check(&*SAMPLES, &mut Script(input)));
