//! The Debian systems that the tests boot under QEMU, each with its kernel.

use std::path::PathBuf;

use anyhow::Result;

use crate::cache;
use crate::debs::{self, Base};

const DEFAULT_KERNEL: &str = "linux-image-cloud-amd64";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guest {
    /// Debian 11, with glibc 2.31.
    Linux5_10,
    Linux6_1,
    Linux6_12,
    /// On 6.1, with Guile and Java.
    Runtimes,
}

impl Guest {
    pub(crate) const ALL: [Self; 4] = [Self::Linux5_10, Self::Linux6_1, Self::Linux6_12, Self::Runtimes];

    pub fn root(self) -> PathBuf {
        cache().join(format!("guest-{self:?}"))
    }

    pub(crate) fn install(self) -> Result<()> {
        let (packages, base) = match self {
            Self::Linux5_10 => (&[DEFAULT_KERNEL][..], Base::Suite("bullseye")),
            Self::Linux6_1 => (&[DEFAULT_KERNEL, "python3-minimal"][..], Base::Empty),
            Self::Linux6_12 => (&["linux-image-6.12-cloud-amd64", "python3-minimal"][..], Base::Empty),
            Self::Runtimes => (&[DEFAULT_KERNEL, "guile-3.0", "openjdk-17-jre-headless"][..], Base::Empty),
        };
        debs::unpack(&self.root(), &[&["busybox-static", "libgcc-s1"], packages].concat(), base)
    }
}
