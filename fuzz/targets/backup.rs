//! A backup's file. What is accepted is written back as a backup that reads the same.

#![no_main]

use entente_fuzz::Script;
use entente_replica::Backup;

/// Two frames of rows, one with a key's deadline and the expiry clock, and the end.
const FRAMES: [&[u8]; 4] = [
    b"\x00\x02\x03t\0a\x011\x03t\0b\x00",
    b"\x00\x01\x03u\0a\x0222",
    b"\x00\x02\x01\xfe\x02\x05\x00\x04\xfet\0a\x08\0\0\0\0\0\0\0\x09",
    b"\x01\x07\x09",
];

fn file(frames: &[Vec<u8>]) -> Vec<u8> {
    let (mut file, mut sum) = (b"ENTEBACK\x02\0\0\0".to_vec(), crc32fast::Hasher::new());
    for frame in frames {
        sum.update(frame);
        file.extend([frame.len() as u32, sum.clone().finalize()].map(u32::to_le_bytes).as_flattened());
        file.extend(frame);
    }
    file
}

fn rewrite(file: &[u8]) -> Option<Vec<u8>> {
    let mut again = Vec::new();
    Backup::read_from(file).ok()?.write_to(&mut again).unwrap();
    Some(again)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let mut frames = FRAMES.map(Vec::from);
    let sound = rewrite(&file(&frames)).expect("the sample is a backup");
    if script.flag() {
        let mut spoiled = sound.clone();
        script.spoil(&mut spoiled);
        return assert_eq!(rewrite(&spoiled).is_some(), spoiled == sound);
    }
    while !script.is_over() {
        let at = script.below(frames.len());
        script.spoil(&mut frames[at]);
    }
    if let Some(once) = rewrite(&file(&frames)) {
        assert_eq!(rewrite(&once).unwrap(), once);
    }
});
