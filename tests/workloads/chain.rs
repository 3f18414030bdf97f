//! A method of a generic type, called from a closure.

use std::time::{Duration, Instant};

struct Spinner<T>(T);

impl<T: Copy> Spinner<T> {
    #[inline(never)]
    fn spin(&self) {
        let end = Instant::now() + Duration::from_millis(400);
        while Instant::now() < end {
            (0..10_000).for_each(|_| _ = std::hint::black_box(self.0));
        }
    }
}

fn main() {
    std::thread::spawn(|| Spinner(7u8).spin()).join().unwrap();
}
