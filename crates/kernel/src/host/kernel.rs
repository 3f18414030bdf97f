//! Which kernel this is, and the known faults of its version.

use crate::host::setting;

/// A release of the mainline or of a stable series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// From the start of a text such as `6.1.27-1`.
    fn parse(text: &str) -> Self {
        let digits = text.split(|c: char| c != '.' && !c.is_ascii_digit()).next().unwrap_or_default();
        let mut numbers = digits.split('.').map(|number| number.parse().unwrap_or(0));
        let mut next = || numbers.next().unwrap_or(0);
        Self(next(), next(), next())
    }

    /// Whether a timer program that reads a process's memory can deadlock it: the hardened copy takes a lock that
    /// the interrupted code may hold. The patch "mm: Fix copy_from_user_nofault()" ends that, and a vendor may have added it.
    pub fn may_lock_up(self) -> bool {
        (Self(5, 19, 0)..Self(6, 1, 36)).contains(&self) || (Self(6, 2, 0)..Self(6, 3, 10)).contains(&self)
    }
}

pub struct Kernel {
    /// As `uname -r` gives it.
    pub release: String,
    pub version: Version,
}

impl Kernel {
    pub fn running() -> Self {
        let [release, build, signature] = ["sys/kernel/osrelease", "sys/kernel/version", "version_signature"]
            .map(|name| setting(&format!("/proc/{name}")));
        // Without /proc, which another check reports.
        let named = || rustix::system::uname().release().to_string_lossy().into_owned();
        Self::described(if release.is_empty() { named() } else { release }, &build, &signature)
    }

    /// Debian and Ubuntu keep the release's third number at zero. Debian gives the real one in the description of
    /// its build, and Ubuntu at the end of its signature.
    fn described(release: String, build: &str, signature: &str) -> Self {
        let named = Version::parse(&release);
        let hints = [build.split_once(" Debian ").map(|(_, rest)| rest), signature.split(' ').next_back()];
        let is_same_series = |hint: &Version| (hint.0, hint.1, 0) == (named.0, named.1, named.2);
        let version = hints.into_iter().flatten().map(Version::parse).find(is_same_series).unwrap_or(named);
        Self { release, version }
    }
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { release, version: version @ Version(major, minor, patch) } = self;
        if *version == Version::parse(release) {
            write!(formatter, "{release}")
        } else {
            write!(formatter, "{release} ({major}.{minor}.{patch})")
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn knows_which_kernels_may_lock_up() {
        let debian = |version| format!("#1 SMP PREEMPT_DYNAMIC Debian {version} (2023-05-08)");
        for (release, build, signature, may_lock_up) in [
            ("5.18.19", "#1 SMP", "", false),
            (
                "5.19.0-46-generic",
                "#47~22.04.1-Ubuntu SMP",
                "Ubuntu 5.19.0-46.47~22.04.1-generic 5.19.17",
                true,
            ),
            ("6.0.19", "#1 SMP", "", true),
            ("6.1.25-37.47.amzn2023.x86_64", "#1 SMP", "", true),
            ("6.1.35", "#1 SMP", "", true),
            ("6.1.36", "#1 SMP", "", false),
            ("6.1.0-9-amd64", &debian("6.1.27-1"), "", true),
            ("6.1.0-10-amd64", &debian("6.1.37-1"), "", false),
            ("6.1.0-0.deb11.13-amd64", &debian("6.1.55-1~bpo11+1"), "", false),
            ("6.1.0-1036-oem", "#36-Ubuntu SMP", "Ubuntu 6.1.0-1036.36-oem 6.1.57", false),
            ("6.1.0-custom", "#1 SMP built on Debian 12.5", "", true),
            ("6.2.0-39-generic", "#40-Ubuntu SMP", "Ubuntu 6.2.0-39.40-generic 6.2.16", true),
            ("6.3.9-arch1-1", "#1 SMP", "", true),
            ("6.3.10", "#1 SMP", "", false),
            ("6.4-rc1", "#1 SMP", "", false),
        ] {
            let kernel = Kernel::described(release.into(), build, signature);
            assert_eq!(kernel.version.may_lock_up(), may_lock_up, "{kernel}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_a_hidden_patch_level_is_taken_from_elsewhere(major: u32, minor: u32, patch in 1u32.., suffix in "([-+]\\PC*)?", noise in "\\PC*") {
            let build = format!("{noise} Debian {major}.{minor}.7");
            let version = |patch| Kernel::described(format!("{major}.{minor}.{patch}{suffix}"), &build, &noise).version;
            prop_assert_eq!((version(patch), version(0)), (Version(major, minor, patch), Version(major, minor, 7)));
        }
    }
}
