//! The hash from which ids are made, alike on every host. The ids are a stored format.

use siphasher::sip::SipHasher13;

pub(crate) fn digest(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}
