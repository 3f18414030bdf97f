//! The numbers of the system calls in which threads wait.

/// What a system call waits for, as far as its number tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syscall {
    /// `futex`, whose first argument is the address waited on.
    Futex,
    Lock,
    /// A time, a signal or a child.
    Sleep,
    /// The first argument counts its descriptors.
    Select,
    /// The second argument counts its descriptors.
    Poll,
    Other,
}

impl Syscall {
    pub fn of(number: u64) -> Self {
        match number {
            202 => Self::Futex,
            // semop, fcntl, flock, semtimedop, futex_waitv
            65 | 72 | 73 | 220 | 449 => Self::Lock,
            // pause, nanosleep, rt_sigtimedwait, rt_sigsuspend, clock_nanosleep
            34 | 35 | 128 | 130 | 230 => Self::Sleep,
            // clone, vfork, wait4, waitid, clone3
            56 | 58 | 61 | 247 | 435 => Self::Sleep,
            // restart_syscall: the kernel no longer says which call a stop interrupted.
            219 => Self::Sleep,
            // select, pselect6
            23 | 270 => Self::Select,
            // poll, ppoll
            7 | 271 => Self::Poll,
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::Syscall;

    #[test]
    fn the_numbers_are_the_c_librarys() {
        let kinds: [(Syscall, &[c_long]); 7] = [
            (Syscall::Futex, &[SYS_futex]),
            (Syscall::Lock, &[SYS_futex_waitv, SYS_flock, SYS_fcntl, SYS_semop, SYS_semtimedop]),
            (Syscall::Sleep, &[SYS_nanosleep, SYS_clock_nanosleep, SYS_pause, SYS_restart_syscall]),
            (Syscall::Sleep, &[SYS_rt_sigsuspend, SYS_rt_sigtimedwait]),
            (Syscall::Sleep, &[SYS_wait4, SYS_waitid, SYS_vfork, SYS_clone, SYS_clone3]),
            (Syscall::Select, &[SYS_select, SYS_pselect6]),
            (Syscall::Poll, &[SYS_poll, SYS_ppoll]),
        ];
        for number in -1..1000 {
            let listed = kinds.iter().find(|(_, numbers)| numbers.contains(&number));
            assert_eq!(
                Syscall::of(number as u64),
                listed.map_or(Syscall::Other, |(kind, _)| *kind),
                "{number}"
            );
        }
    }
}
