use profiler_model::labels::Fault::{Malformed, ReservedKey, TooLong, TooManyKeys};
use profiler_model::time::SECOND;
use proptest::prelude::*;

use super::*;

fn parser() -> LabelParser {
    LabelParser::new(vec!["state".into()])
}

fn shown(labels: &ProgramLabels) -> String {
    Vec::from_iter(labels.named_pairs().map(|(key, value)| format!("{key}={value}"))).join(",")
}

fn of_record(parser: &mut LabelParser, keys: &mut AttributeKeys, attributes: &[u8]) -> ProgramLabels {
    let header = LabelsHeader { source: LabelsHeader::THREAD_CONTEXT, ..bytemuck::zeroed() };
    let record = [&[7; size_of::<ThreadRecord>()], attributes].concat();
    parser.of_sample([(header, &record[..])].into_iter(), keys)
}

#[test]
fn a_bad_pair_costs_only_itself() {
    let (long, cut) = (format!("a={}", "é".repeat(65)), format!("a={}…", "é".repeat(62)));
    let cases = [
        (" b = x=y , a=1,,a=2,c=3,c=", "a=2,b=x=y", None),
        ("a=1,junk", "a=1", Some(Malformed)),
        ("a=1,=2,b c=3,9=4,trace_id=12", "a=1", Some(Malformed)),
        ("STATE=asleep,a=1", "a=1", Some(ReservedKey)),
        (&long, &cut, Some(TooLong)),
        ("a=1,b=23\u{ffff}", "a=1,b=23…", Some(TooLong)),
        ("a=1,b\u{ffff}", "a=1", Some(TooLong)),
    ];
    for (text, expected, fault) in cases {
        let labels = parser().of_text(text);
        assert_eq!((&*shown(&labels), labels.fault()), (expected, fault), "{text}");
    }
    let many = parser().of_text(&String::from_iter((0..20).map(|number| format!("k{number}=v,"))));
    assert_eq!((many.named_pairs().count(), many.fault()), (MOST_PAIRS, Some(TooManyKeys)));
}

#[test]
fn a_text_may_name_its_trace() {
    let labels = parser().of_text(&format!("trace_id={},span_id={:016x}", "Ab".repeat(16), 9));
    assert_eq!(labels, ProgramLabels { set: None, trace: Trace::Active { id: [0xab; 16], span: 9 } });
}

#[test]
fn attributes_get_their_keys_late_and_an_unlisted_one_is_passed_over() {
    let (mut parser, mut keys) = (parser(), AttributeKeys::default());
    let attributes = b"\x00\x01r\x01\x01a\x01\x01b\x02\x01s\x09\x01u\x01\x05cut";
    let early = of_record(&mut parser, &mut keys, attributes);
    assert!(keys.begin_read(0) && keys.is_awaited() && !keys.begin_read(0));
    keys.learn(&["datadog.local_root_span_id", "route", "state"].map(String::from), &parser, 0);
    let late = of_record(&mut parser, &mut keys, attributes);
    assert_eq!([shown(&early), shown(&late)], ["route=b", "route=b"]);
    assert_eq!((late.fault(), late.trace), (Some(ReservedKey), early.trace));
    assert!(!keys.begin_read(1) && keys.begin_read(SECOND) && !keys.is_awaited());
}

proptest! {
    #![proptest_config(profiler_testing::seeded())]

    #[test]
    fn any_text_keeps_to_the_limits_and_its_labels_read_back(text in r"(([a-c]{1,2}|state|\PC{0,70})=?\PC{0,70},){0,24}") {
        let labels = parser().of_text(&text);
        prop_assert!(labels.named_pairs().count() <= MOST_PAIRS);
        for (key, value) in labels.named_pairs() {
            prop_assert!(key != "state" && key.len() <= LONGEST_KEY_BYTES && value.len() <= LONGEST_VALUE_BYTES);
        }
        let again = parser().of_text(&shown(&labels));
        prop_assert_eq!((shown(&again), again.fault()), (shown(&labels), None));
    }

    #[test]
    fn any_bytes_keep_to_the_limits(sources in prop::collection::vec((0..3u32, 0..5u32, any::<Vec<u8>>()), 0..3)) {
        let sources = sources.iter().map(|(source, char_width, bytes)| {
            (LabelsHeader { source: *source, char_width: *char_width, ..bytemuck::zeroed() }, &bytes[..])
        });
        let labels = parser().of_sample(sources, &mut AttributeKeys::default());
        let pairs = labels.set.as_ref().map_or(&[][..], |set| set.pairs());
        prop_assert!(pairs.len() <= MOST_PAIRS && pairs.iter().all(|(_, value)| value.len() <= LONGEST_VALUE_BYTES));
    }
}
