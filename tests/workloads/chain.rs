//! A method of a generic type, called from a closure.

/// The first field of that file is the thread's CPU time.
fn cpu_ns() -> u64 {
    std::fs::read_to_string("/proc/thread-self/schedstat")
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

struct Spinner<T>(T);

impl<T: Copy> Spinner<T> {
    #[inline(never)]
    fn spin(&self) {
        while cpu_ns() < 400_000_000 {
            (0..1_000_000).for_each(|_| _ = std::hint::black_box(self.0));
        }
    }
}

fn main() {
    std::thread::spawn(|| Spinner(7u8).spin()).join().unwrap();
}
