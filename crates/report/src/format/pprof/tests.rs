use std::io::{Read, Write};

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use profiler_proto::v1::{GroupBy, SortBy};
use proptest::prelude::*;
use prost::Message;

use super::write;
use crate::profile::Profile;
use crate::testing::{any_samples, build, flatten, profile_of, seeded};

fn read(bytes: &[u8]) -> Result<Profile, crate::Corrupt> {
    crate::input::read(bytes, None)
}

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
        let loaded = read(&saved(&profile)).unwrap();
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
        if let Ok(profile) = read(&bytes) {
            let table = crate::table(&profile, GroupBy::Line, SortBy::Self_);
            prop_assert!(table.rows.iter().all(|row| row.cumul_ns <= table.total_ns));
        }
    }
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let newer = profiler_proto::pprof::Profile { format_version: 2, ..Default::default() };
    let bytes = edited(&profile_of(&[(1, "f", 1)]), |plain| plain.extend(newer.encode_to_vec()));
    assert_eq!(read(&bytes).unwrap_err().to_string(), "it has format version 2, which needs a newer profctl");
}

#[test]
fn another_tools_file_has_its_inlined_calls_units_and_bare_addresses() {
    use profiler_proto::pprof::{self, Function, Line, Location, Mapping, Sample, ValueType};
    let strings = ["", "wall", "milliseconds", "outer", "inner", "/lib/x.so", "space", "bytes"];
    let mut file = pprof::Profile {
        strings: strings.map(Vec::from).into(),
        sample_types: vec![ValueType { r#type: 1, unit: 2 }, ValueType { r#type: 6, unit: 7 }],
        functions: [3, 4].map(|id| Function { id, name: id as i64, ..Default::default() }).into(),
        mappings: vec![Mapping { id: 1, start: 0x1000, file: 5, ..Default::default() }],
        locations: vec![
            Location {
                id: 1,
                lines: [4, 3].map(|function| Line { function, line: -1 }).into(),
                ..Default::default()
            },
            Location { id: 2, mapping: 1, address: 0x1010, lines: Vec::new() },
        ],
        samples: vec![Sample { locations: vec![2, 1], values: vec![3, 2048], ..Default::default() }],
        ..Default::default()
    };
    for (default_sample_type, total) in [(0, "2.0 KiB of space"), (1, "3.0 ms of wall time")] {
        file.default_sample_type = default_sample_type;
        let profile = read(&saved(&read(&file.encode_to_vec()).unwrap())).unwrap();
        let names: Vec<_> = flatten(&profile).remove(0).stack.into_iter().map(|frame| frame.0.name).collect();
        assert_eq!(names, ["outer", "inner", "x.so+0x10"]);
        assert_eq!(crate::Measure::of(&profile.coverage).total(1, profile.total().ns), total);
    }
}
