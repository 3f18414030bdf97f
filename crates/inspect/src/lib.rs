//! All that parses a target's bytes.
