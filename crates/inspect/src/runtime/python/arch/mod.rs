//! What depends on the processor.

#[cfg(test)]
mod headers;
#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
mod x86_64_objects;
#[cfg(target_arch = "x86_64")]
mod x86_64_suspended;

#[cfg(target_arch = "x86_64")]
pub(super) use self::{x86_64::*, x86_64_objects::*, x86_64_suspended::*};
