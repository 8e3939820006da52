/// Numbers at which arithmetic tends to break.
const EXTREMES: [u64; 10] = [
    u64::MAX,
    u64::MAX - 1,
    1 << 63,
    (1 << 63) - 1,
    1 << 62,
    1 << 40,
    1 << 32,
    (1 << 32) - 1,
    1 << 24,
    1 << 16,
];

/// The fuzzer's input, read as a series of choices. Past its end every choice is the first.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A number below `limit`, or zero if there is none.
    pub fn below(&mut self, limit: usize) -> usize {
        let high = if limit > 256 { usize::from(self.byte()) << 8 } else { 0 };
        (high | usize::from(self.byte())) % limit.max(1)
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// Up to 255 bytes.
    pub fn bytes(&mut self) -> &'a [u8] {
        let length = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }

    /// Makes one to three edits, of kinds that often leave the bytes well formed.
    pub fn spoil(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..=self.below(3) {
            let at = self.below(bytes.len());
            let (removed, inserted) = match self.below(8) {
                0 => (1, vec![self.byte()]),
                1 => (1, vec![bytes.get(at).map_or(0, |byte| byte.wrapping_add(self.pick(&[1, 255])))]),
                2 => {
                    let number = bytes[at..].iter().take_while(|byte| **byte >= 0x80).count() + 1;
                    (number, postcard::to_stdvec(&self.pick(&EXTREMES)).unwrap())
                }
                3 => (8, self.pick(&EXTREMES).to_le_bytes().into()),
                4 => (self.below(32), Vec::new()),
                5 => (0, bytes[at..].iter().copied().take(self.below(32)).collect()),
                6 => (self.below(32), self.bytes().into()),
                _ => (bytes.len(), self.bytes().into()),
            };
            bytes.splice(at..bytes.len().min(at + removed), inserted);
        }
    }
}
