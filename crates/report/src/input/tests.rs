use std::io::Write;

use flate2::write::GzEncoder;
use profiler_proto::pprof::{self, Function, Label, Line, Location, Sample, ValueType};
use proptest::prelude::*;
use prost::Message;

use super::read;
use crate::testing::{any_samples, build, flatten, seeded};

/// Gzip files concatenate.
fn gzipped(bytes: &[u8], times: usize) -> Vec<u8> {
    let mut out = GzEncoder::new(Vec::new(), flate2::Compression::best());
    out.write_all(bytes).unwrap();
    out.finish().unwrap().repeat(times)
}

/// One function with that name, at location 1.
fn pprof_of(name: &str) -> pprof::Profile {
    pprof::Profile {
        strings: ["", "samples", name].map(Vec::from).into(),
        sample_types: vec![ValueType { r#type: 1, unit: 0 }],
        functions: vec![Function { id: 1, name: 2, ..Function::default() }],
        locations: vec![location(1, 1)],
        ..pprof::Profile::default()
    }
}

fn location(id: u64, lines: usize) -> Location {
    Location { id, lines: vec![Line { function: 1, line: id as i64 }; lines], ..Location::default() }
}

fn sample(locations: Vec<u64>) -> Sample {
    Sample { locations, values: vec![1], ..Sample::default() }
}

#[test]
fn a_small_file_may_not_describe_a_huge_profile() {
    let long_name = "f".repeat(1 << 20);
    let inlined = || (1..=20).map(|id| location(id, 10_000)).collect();
    let labelled = |number| Sample {
        labels: vec![Label { key: 2, text: 2, number: 0 }],
        start_unix_ns: number,
        end_unix_ns: number,
        ..sample(vec![1])
    };
    let triple = |index: u64| sample(vec![1 + index % 20, 1 + index / 20 % 20, 1 + index / 400]);
    let files = [
        pprof::Profile { locations: (1..1000).map(|id| location(id, 1)).collect(), ..pprof_of(&long_name) },
        pprof::Profile {
            format_version: 1,
            samples: (1..1000).map(|number| Sample { values: vec![1, 1], ..labelled(number) }).collect(),
            ..pprof_of(&long_name)
        },
        pprof::Profile { locations: inlined(), samples: (0..8000).map(triple).collect(), ..pprof_of("f") },
    ];
    let deep = |root| format!("{root}{} 1\n", ";f".repeat(60_000));
    let texts = [
        gzipped((0..100).map(deep).collect::<String>().as_bytes(), 1),
        gzipped(&[b'\n'; 1 << 20], 40),
        [gzipped(br#"{"contexts":["#, 1), gzipped(br#"{"profile":[]},"#.repeat(100_000).as_slice(), 20)]
            .concat(),
    ];
    for (index, file) in files.map(|file| gzipped(&file.encode_to_vec(), 1)).iter().chain(&texts).enumerate()
    {
        let refusal = read(file, None).err().map(|error| error.to_string());
        assert!(refusal.as_ref().is_some_and(|why| why.contains("far too much")), "{index}: {refusal:?}");
    }
}

#[test]
fn a_deep_stack_counts_once_for_each_process_or_thread_that_has_it() {
    let read_with = |key: &str| {
        let mut file = pprof_of("f");
        file.strings.extend(
            [key.to_string()].into_iter().chain((0..100).map(|name| name.to_string())).map(Vec::from),
        );
        let named =
            |text| Sample { labels: vec![Label { key: 3, text, number: 0 }], ..sample(vec![1; 60_000]) };
        file.samples = (4..104).map(named).collect();
        read(&gzipped(&file.encode_to_vec(), 1), None).map(|profile| profile.total().samples)
    };
    for key in ["process", "thread", "state", "task_chain"] {
        assert!(read_with(key).unwrap_err().to_string().contains("far too much"), "{key}");
    }
    assert_eq!(read_with("request").unwrap(), 100);
}

#[test]
fn one_huge_sample_or_line_is_refused() {
    let file = pprof::Profile { samples: vec![sample(vec![1; 3 << 20])], ..pprof_of("f") };
    assert!(read(&file.encode_to_vec(), None).unwrap_err().to_string().contains("more than 2 MiB"));
    assert!(read(&gzipped(&[b'f'; 1 << 20], 80), None).unwrap_err().to_string().contains("line 1 is longer"));
}

#[test]
fn a_sound_file_that_packs_well_is_read_whole() {
    let deep = pprof::Profile { samples: vec![sample(vec![1; 5000]); 100], ..pprof::Profile::default() };
    let pprof = [gzipped(&deep.encode_to_vec(), 20), gzipped(&pprof_of("f").encode_to_vec(), 1)].concat();
    // Its pieces end within characters, and between CR and LF.
    let folded = gzipped(format!("{} 1\r\n", ["é"; 5000].join(";")).repeat(100).as_bytes(), 20);
    for file in [pprof, folded] {
        let profile = read(&file, None).unwrap();
        assert_eq!((profile.total().samples, profile.stack_count()), (2000, 5001));
    }
}

#[test]
fn text_that_begins_like_pprof_is_text() {
    let text = "\n日本語;work 1\n".repeat(200_000);
    assert_eq!(read(text.as_bytes(), None).unwrap().total().samples, 200_000);
}

#[test]
fn a_time_before_1970_is_refused() {
    let samples = vec![Sample { values: vec![1, 1], start_unix_ns: i64::MIN, ..sample(vec![1]) }];
    let file = pprof::Profile { format_version: 1, samples, ..pprof_of("f") };
    assert!(read(&file.encode_to_vec(), None).unwrap_err().to_string().contains("impossible number"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_field_may_straddle_two_pieces(samples in any_samples(), short in 0..600usize) {
        let (profile, mut saved) = (build(&samples), Vec::new());
        crate::format::pprof::write(&mut saved, &profile).unwrap();
        let padding = pprof::Profile { comments: vec![0; (64 << 10) - short], ..pprof::Profile::default() };
        let padded = [gzipped(&padding.encode_to_vec(), 1), saved].concat();
        prop_assert_eq!(flatten(&read(&padded, None).unwrap()), flatten(&profile));
    }
}
