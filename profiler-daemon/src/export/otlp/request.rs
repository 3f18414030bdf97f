//! A window as OTLP profiles.

use std::collections::BTreeMap;

use foldhash::HashMap;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development as otlp;
use opentelemetry_proto::tonic::resource::v1::Resource;
use profiler_fleet::digest;
use profiler_history::StoredWindow;
use profiler_report::{FrameId, Kind, Profile, StackId, Thread, ThreadId, Weight, is_waiting, label};
use prost::Message;

/// The labels that belong to a sample. The others belong to its resource.
const OF_SAMPLES: [&str; 4] = [label::STATE, label::GIL_WAITERS, label::TASK, label::TASK_CHAIN];
/// A request is begun with no more frames than this, so that it is seldom built twice.
const FRAMES_AT_FIRST: usize = 1 << 20;

type Sample = (ThreadId, StackId, Weight);

/// Each entry is there once, and the first is blank.
struct Table<T> {
    entries: Vec<T>,
    indices: HashMap<Vec<u8>, i32>,
}

impl<T: Default> Default for Table<T> {
    fn default() -> Self {
        Self { entries: vec![T::default()], indices: [(Vec::new(), 0)].into_iter().collect() }
    }
}

impl<T: Message> Table<T> {
    fn add(&mut self, entry: T) -> i32 {
        *self.indices.entry(entry.encode_to_vec()).or_insert_with(|| {
            self.entries.push(entry);
            self.entries.len() as i32 - 1
        })
    }
}

#[derive(Default)]
struct Dictionary {
    strings: Table<String>,
    attributes: Table<otlp::KeyValueAndUnit>,
    mappings: Table<otlp::Mapping>,
    functions: Table<otlp::Function>,
    locations: Table<otlp::Location>,
    stacks: Table<otlp::Stack>,
    frames: HashMap<FrameId, i32>,
}

fn text(text: &str) -> AnyValue {
    AnyValue { value: Some(any_value::Value::StringValue(text.into())) }
}

fn number(number: u64) -> AnyValue {
    AnyValue { value: Some(any_value::Value::IntValue(number as i64)) }
}

fn frame_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Python => "cpython",
        Kind::Kernel => "kernel",
        Kind::Java => "jvm",
        Kind::Scheme => "guile",
        Kind::Marker => "abort-marker",
        Kind::Native | Kind::Cython | Kind::Mypyc | Kind::Unspecified => "native",
    }
}

impl Dictionary {
    fn string(&mut self, text: &str) -> i32 {
        self.strings.add(text.into())
    }

    fn attribute(&mut self, key: &str, value: AnyValue) -> i32 {
        let key_strindex = self.string(key);
        self.attributes.add(otlp::KeyValueAndUnit { key_strindex, value: Some(value), unit_strindex: 0 })
    }

    fn location(&mut self, profile: &Profile, id: FrameId) -> i32 {
        if let Some(index) = self.frames.get(&id) {
            return *index;
        }
        let (frame, function) = (profile.frame(id), profile.function_of(id));
        let [name_strindex, filename_strindex, module] =
            [&function.name, profile.file_of(frame), &function.module].map(|text| self.string(text));
        let start_line = if frame.file.is_empty() { function.line.into() } else { 0 };
        let function_index = self.functions.add(otlp::Function {
            name_strindex,
            filename_strindex,
            start_line,
            system_name_strindex: 0,
        });
        let mut attribute_indices =
            vec![self.attribute("profile.frame.type", text(frame_type(function.kind())))];
        if function.plumbing {
            let truth = AnyValue { value: Some(any_value::Value::BoolValue(true)) };
            attribute_indices.push(self.attribute("profilerd.plumbing", truth));
        }
        let index = self.locations.add(otlp::Location {
            mapping_index: self
                .mappings
                .add(otlp::Mapping { filename_strindex: module, ..Default::default() }),
            address: 0,
            lines: vec![otlp::Line { function_index, line: frame.line.into(), column: 0 }],
            attribute_indices,
        });
        *self.frames.entry(id).or_insert(index)
    }

    fn sample(&mut self, profile: &Profile, (thread, stack, weight): Sample) -> otlp::Sample {
        let thread = profile.thread(thread);
        let location_indices =
            profile.leaf_to_root(stack).map(|frame| self.location(profile, frame)).collect();
        let mut attribute_indices = vec![
            self.attribute("thread.id", number(thread.tid.into())),
            self.attribute("thread.name", text(&thread.name)),
        ];
        for (key, value) in OF_SAMPLES.iter().filter_map(|key| thread.labels.get_key_value(*key)) {
            attribute_indices.push(self.attribute(&format!("profilerd.{key}"), text(value)));
        }
        otlp::Sample {
            stack_index: self.stacks.add(otlp::Stack { location_indices }),
            attribute_indices,
            values: vec![weight.ns as i64],
            ..Default::default()
        }
    }

    fn finish(self, resource_profiles: Vec<otlp::ResourceProfiles>) -> ExportProfilesServiceRequest {
        let dictionary = otlp::ProfilesDictionary {
            mapping_table: self.mappings.entries,
            location_table: self.locations.entries,
            function_table: self.functions.entries,
            link_table: vec![otlp::Link::default()],
            string_table: self.strings.entries,
            attribute_table: self.attributes.entries,
            stack_table: self.stacks.entries,
        };
        ExportProfilesServiceRequest { resource_profiles, dictionary: Some(dictionary) }
    }
}

fn resource(thread: &Thread) -> Resource {
    let labels = &thread.labels;
    let has_pod = labels.contains_key(label::POD);
    let service = [label::WORKLOAD, label::UNIT].iter().find_map(|key| labels.get(*key));
    let mut attributes = BTreeMap::from([
        ("process.pid".to_string(), number(thread.pid.into())),
        ("process.executable.name".into(), text(&thread.comm)),
        ("process.title".into(), text(&thread.process_name)),
        ("service.name".into(), text(service.unwrap_or(&thread.process_name))),
    ]);
    for (key, value) in labels.iter().filter(|(key, _)| !OF_SAMPLES.contains(&key.as_str())) {
        let kind = labels.get(label::WORKLOAD_KIND).map(|kind| kind.to_lowercase());
        let key = match (key.as_str(), kind.as_deref()) {
            (label::NODE, _) => {
                attributes.extend(has_pod.then(|| ("k8s.node.name".into(), text(value))));
                "host.name".into()
            }
            (label::CGROUP, _) => "process.linux.cgroup".into(),
            (label::CONTAINER_ID, _) => "container.id".into(),
            (label::CONTAINER, _) if has_pod => "k8s.container.name".into(),
            (label::POD, _) => "k8s.pod.name".into(),
            (label::POD_UID, _) => "k8s.pod.uid".into(),
            (label::NAMESPACE, _) => "k8s.namespace.name".into(),
            (
                label::WORKLOAD,
                Some(kind @ ("deployment" | "statefulset" | "daemonset" | "replicaset" | "job" | "cronjob")),
            ) => {
                format!("k8s.{kind}.name")
            }
            (key, _) if label::BUILT_IN.contains(&key) => format!("profilerd.{key}"),
            (key, _) => key.into(),
        };
        attributes.insert(key, text(value));
    }
    let pair = |(key, value)| KeyValue { key, value: Some(value), ..Default::default() };
    Resource { attributes: attributes.into_iter().map(pair).collect(), ..Default::default() }
}

/// `offset` tells the parts of a window apart.
fn build(window: &StoredWindow, samples: &[Sample], offset: usize) -> ExportProfilesServiceRequest {
    let (profile, mut dictionary) = (&window.profile, Dictionary::default());
    let (mut resources, mut resource_of) = (Table::<Resource>::default(), HashMap::default());
    let mut grouped = BTreeMap::<i32, BTreeMap<bool, Vec<otlp::Sample>>>::new();
    for sample in samples {
        let thread = profile.thread(sample.0);
        let index = *resource_of.entry(sample.0).or_insert_with(|| resources.add(resource(thread)));
        let of_kind = grouped.entry(index).or_default().entry(is_waiting(thread)).or_default();
        of_kind.push(dictionary.sample(profile, *sample));
    }
    let coverage = &profile.coverage;
    let resource_profiles = grouped.into_iter().map(|(index, kinds)| {
        let profiles = kinds.into_iter().map(|(is_waiting, samples)| {
            let kind = otlp::ValueType {
                type_strindex: dictionary.string(if is_waiting { "off_cpu" } else { "cpu" }),
                unit_strindex: dictionary.string("nanoseconds"),
            };
            let id = |half| {
                digest(
                    format!("{}/{}/{offset}/{index}/{is_waiting}/{half}", window.origin, window.position.id)
                        .as_bytes(),
                )
            };
            otlp::Profile {
                sample_type: Some(kind),
                samples,
                time_unix_nano: coverage.start_unix_ns as u64,
                duration_nano: coverage.end_unix_ns.abs_diff(coverage.start_unix_ns),
                period_type: Some(kind),
                period: coverage.period_ns as i64,
                profile_id: [0, 1].into_iter().flat_map(|half| id(half).to_le_bytes()).collect(),
                ..Default::default()
            }
        });
        let scope = InstrumentationScope {
            name: "profilerd".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        otlp::ResourceProfiles {
            resource: Some(std::mem::take(&mut resources.entries[index as usize])),
            scope_profiles: vec![otlp::ScopeProfiles {
                scope: Some(scope),
                profiles: profiles.collect(),
                ..Default::default()
            }],
            ..Default::default()
        }
    });
    let resource_profiles = resource_profiles.collect();
    dictionary.finish(resource_profiles)
}

pub(super) fn empty() -> ExportProfilesServiceRequest {
    Dictionary::default().finish(Vec::new())
}

/// The same requests each time, with the samples in each. Only one of a single stack can be larger than asked.
pub(super) fn of(
    window: &StoredWindow,
    most_bytes: usize,
) -> impl Iterator<Item = (ExportProfilesServiceRequest, u64)> {
    let (samples, mut offset): (Vec<Sample>, _) = (window.profile.samples().collect(), 0);
    std::iter::from_fn(move || {
        let mut frames = 0;
        let fit = samples[offset..].iter().take_while(|(_, stack, _)| {
            let depth = 1 + window.profile.leaf_to_root(*stack).count();
            frames += depth;
            frames - depth < FRAMES_AT_FIRST
        });
        let mut length = Some(fit.count()).filter(|length| *length > 0)?;
        loop {
            let part = &samples[offset..offset + length];
            let request = build(window, part, offset);
            if request.encoded_len() <= most_bytes || length == 1 {
                offset += length;
                return Some((request, part.iter().map(|(.., weight)| weight.samples).sum()));
            }
            length /= 2;
        }
    })
}
