//! File storage beside the bare system calls that it rests on.
//!
//!     cargo bench -p entente-io --bench file

use std::fs::File;
use std::io::{Seek, Write};
use std::time::{Duration, Instant};

use entente_core::{Log, Storage};
use entente_io::FileStorage;

const RECORD: [u8; 100] = [7; 100];
const SYNCS: usize = 6000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The system's temporary directory may be in memory.
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let storage = FileStorage::open(&directory)?;
    let open = |name| {
        let mut count = 0;
        let mut visit = |_, _: &[u8]| {
            count += 1;
            Ok(())
        };
        storage.open(name, &mut visit).map(|log| (log, count))
    };

    let mut grown = File::create(directory.path().join("grown"))?;
    let mut filled = File::create(directory.path().join("filled"))?;
    (0..SYNCS).try_for_each(|_| filled.write_all(&RECORD))?;
    filled.sync_all().and_then(|()| filled.rewind())?;
    let bare = |file: &mut File| file.write_all(&RECORD).and_then(|()| file.sync_data()).unwrap();
    let ours = |log: &mut dyn Log| log.append(&RECORD).and_then(|_| log.sync()).unwrap();
    let mut log = open("synced")?.0;
    let mut rows: [(_, &mut dyn FnMut(), Vec<Duration>); _] = [
        ("bare, appending", &mut || bare(&mut grown), Vec::new()),
        ("bare, overwriting", &mut || bare(&mut filled), Vec::new()),
        ("FileStorage", &mut || ours(&mut *log), Vec::new()),
    ];
    for _ in 0..SYNCS / 200 {
        for (_, work, times) in &mut rows {
            times.extend((0..200).map(|_| timed(&mut *work).0));
        }
    }
    println!("{:<28} {:>9} {:>9} {:>9}", "write 100 bytes and sync", "median", "p99", "mean");
    for (name, _, mut times) in rows {
        times.sort();
        let mean = times.iter().sum::<Duration>() / SYNCS as u32;
        println!("{name:<28} {:>9.0?} {:>9.0?} {mean:>9.0?}", times[SYNCS / 2], times[SYNCS * 99 / 100]);
    }
    drop(log);
    assert_eq!(open("synced")?.1, SYNCS);

    println!("\n{:<28} {:>9} {:>9} {:>9}", "one sync at the end", "append", "MB/s", "open MB/s");
    for (name, size, count) in [("small", 100, 1_000_000), ("bulk", 1 << 20, 200)] {
        let (mut log, record) = (open(name)?.0, vec![7; size]);
        let (writing, ()) = timed(|| {
            (0..count).try_for_each(|_| log.append(&record).map(drop)).and_then(|()| log.sync()).unwrap();
        });
        drop(log);
        let (reading, found) = timed(|| open(name).unwrap().1);
        assert_eq!(found, count);
        let rate = |time: Duration| (size * count) as f64 / 1e6 / time.as_secs_f64();
        let label = format!("{count} of {size} bytes");
        println!(
            "{label:<28} {:>9.1?} {:>9.0} {:>9.0}",
            writing / count as u32,
            rate(writing),
            rate(reading)
        );
        storage.remove(name)?;
    }
    Ok(())
}

fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let began = Instant::now();
    let result = work();
    (began.elapsed(), result)
}
