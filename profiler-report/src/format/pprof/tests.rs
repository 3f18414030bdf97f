use std::io::{Read, Write};

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use profiler_proto::v1::{GroupBy, SortBy};
use proptest::prelude::*;
use prost::Message;

use super::*;
use crate::profile::Profile;
use crate::testing::{any_samples, build, flatten, profile_of, seeded};

fn saved(profile: &Profile) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut bytes, profile).unwrap();
    bytes
}

fn edited(profile: &Profile, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut plain = Vec::new();
    GzDecoder::new(&*saved(profile)).read_to_end(&mut plain).unwrap();
    edit(&mut plain);
    let mut out = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    out.write_all(&plain).unwrap();
    out.finish().unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_saved_profile_loses_nothing(samples in any_samples(), lost in 0..9u64) {
        let mut profile = build(&samples);
        profile.coverage.lost.insert("ring_buffer_full".into(), lost);
        let loaded = read(&*saved(&profile)).unwrap();
        prop_assert_eq!(flatten(&loaded), flatten(&profile));
        prop_assert_eq!(loaded.coverage, profile.coverage);
    }

    #[test]
    fn a_cut_file_is_refused(samples in any_samples(), cut in any::<prop::sample::Index>()) {
        let bytes = saved(&build(&samples));
        prop_assert!(read(&bytes[..cut.index(bytes.len())]).is_err());
    }

    #[test]
    fn damage_is_refused_or_still_adds_up(
        samples in any_samples(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let bytes = edited(&build(&samples), |plain| damage.iter().for_each(|(at, byte)| *at.get_mut(plain) = *byte));
        if let Ok(profile) = read(&*bytes) {
            let table = crate::table(&profile, GroupBy::Line, SortBy::Self_);
            prop_assert!(table.rows.iter().all(|row| row.cumul_ns <= table.total_ns));
        }
    }
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let newer = profiler_proto::pprof::Profile { format_version: 2, ..Default::default() };
    let bytes = edited(&profile_of(&[(1, "f", 1)]), |plain| plain.extend(newer.encode_to_vec()));
    assert_eq!(
        read(&*bytes).unwrap_err().to_string(),
        "it has format version 2, which needs a newer profctl"
    );
}
