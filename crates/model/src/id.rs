//! Numbers that must not be mistaken for each other.

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.0.fmt(out)
            }
        }
    )*};
}

ids! {
    /// A process, in the daemon's PID namespace.
    Pid(u32);
    /// A thread, in the daemon's PID namespace.
    Tid(u32);
    /// A thread as the scheduler's programs know it. Unlike a [`Tid`], it survives an exec.
    TaskId(u64);
    /// One process from a fork or an exec to its next exec. Never reused.
    ProgramId(u64);
    /// A mapped file. Never reused.
    BinaryId(u64);
    /// A position in a binary's file.
    FileOffset(u64);
    /// An interpreter's code object, as the kernel's walker numbered it.
    CodeId(u64);
    /// An index in the list of runtimes.
    RuntimeId(u8);
    /// The number by which clients know a session.
    SessionId(u32);
}

impl Pid {
    pub fn leader(self) -> Tid {
        Tid(self.0)
    }
}
