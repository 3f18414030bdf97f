//! Questions about the whole fleet.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use profiler_history::NO_WAITS;
use profiler_proto::v1::{Filter, Mode, Timeline};
use profiler_report::{
    Coverage, Frame, FrameId, Function, Kind, Profile, Selector, StackId, Steps, Thread, ThreadId, WALL,
    Weight,
};

use crate::client::{Access, Client};
use crate::rows::Take;
use crate::schema::{self, FIRST_SUM_SLOT, HOUR_S, Meta, SECOND, SLOT_S, check_cluster};
use crate::sql::{self, Span, list, text};

const PATIENCE: Duration = Duration::from_secs(600);
const WINDOW_S: u32 = 5;
/// A statement may have 256 KiB.
const IDS_AT_ONCE: usize = 10_000;
const MOST_STEPS: u32 = 10_000;

/// What an answer must tell apart. ClickHouse sums over all else.
#[derive(Clone, Default)]
pub struct Detail {
    pub stacks: bool,
    /// Of processes.
    pub names: bool,
    /// Of processes and threads, with the threads' names.
    pub ids: bool,
    pub all_labels: bool,
    pub labels: Vec<String>,
}

impl Detail {
    pub fn all() -> Self {
        Self { stacks: true, names: true, ids: true, all_labels: true, labels: Vec::new() }
    }

    /// Adds what it takes to apply a filter to the answer.
    pub fn and_for(mut self, filter: &Filter) -> Self {
        self.names |= !filter.comms.is_empty();
        self.ids |= !filter.pids.is_empty() || !filter.threads.is_empty();
        self.stacks |= !filter.focus.is_empty() || !filter.ignore.is_empty();
        let keys = filter.labels.iter().filter_map(|term| Some(term.split_once('=')?.0));
        let container = profiler_report::label::CONTAINER;
        let ids = keys.clone().filter(|key| *key == container).map(|_| profiler_report::label::CONTAINER_ID);
        self.labels.extend(keys.chain(ids).map(String::from));
        self
    }

    /// The columns of a thread, blank where they do not matter. `None` if none does.
    fn columns(&self) -> Option<[String; 7]> {
        let kept =
            |is_kept: bool, column: &str, blank: &str| if is_kept { column } else { blank }.to_string();
        let keys = list(self.labels.iter().map(|key| text(key)).chain([text("")]));
        let labels = |column: &str| {
            kept(
                self.all_labels,
                column,
                &format!("arrayFilter((x, k) -> has([{keys}], k), {column}, label_keys)"),
            )
        };
        (self.names || self.ids || self.all_labels || !self.labels.is_empty()).then(|| {
            [
                kept(self.ids, "pid", "toUInt32(0)"),
                kept(self.ids, "tid", "toUInt32(0)"),
                kept(self.names, "process_name", "''"),
                kept(self.names, "comm", "''"),
                kept(self.ids, "name", "''"),
                labels("label_keys"),
                labels("label_values"),
            ]
        })
    }
}

#[derive(Clone)]
pub struct Fleet {
    client: Client,
    cluster: Option<String>,
}

struct Question {
    span: Span,
    selector: Selector,
    /// Conditions on threads, and on windows and samples.
    threads: String,
    attempts: String,
}

impl Fleet {
    pub fn open(url: &str, access: &Access) -> Result<Self> {
        let client = Client::new(url, access, PATIENCE)?;
        let meta = Meta::read(&client)?.with_context(|| {
            format!(
                "ClickHouse at {url} has no profiles in {}: start a profilerd with --clickhouse",
                client.database
            )
        })?;
        let cluster = access.clickhouse_cluster.clone().or(meta.cluster);
        cluster.iter().try_for_each(|cluster| check_cluster(&client, cluster))?;
        Ok(Self { client, cluster })
    }

    /// That of every shard. A table in a subquery is each shard's own.
    fn table(&self, table: &str) -> String {
        match (&self.cluster, &self.client.database) {
            (Some(cluster), database) => format!("cluster('{cluster}', '{database}', '{table}')"),
            (None, database) => format!("{database}.{table}"),
        }
    }

    fn question(&self, span_ns: &Range<i64>, mut filter: Filter, may_sum: bool) -> Result<Question> {
        filter.set_mode(filter.mode().max(Mode::Cpu));
        let selector = Selector::new(filter.clone())?;
        let [first, last] = [span_ns.start, span_ns.end.saturating_sub(1)].map(schema::seconds);
        let span = Span(first - first % WINDOW_S..last - last % WINDOW_S + WINDOW_S);
        let threads = format!("{} AND {}", span.in_weeks(), sql::accepts(&filter, &selector));
        let attempts = span.attempts(&self.client.database, may_sum, selector.wants_waits());
        Ok(Question { span, selector, threads, attempts })
    }

    fn of_accepted_threads(&self, question: &Question) -> String {
        format!("thread IN (SELECT id FROM {}.threads WHERE {})", self.client.database, question.threads)
    }

    /// `slots` lists those of plain windows, or else they are all of the span's.
    fn chosen_samples(question: &Question, slots: Option<&[u32]>) -> String {
        let Question { span, attempts, .. } = question;
        let [first, last] = span.hours().map(|hour| FIRST_SUM_SLOT + hour);
        let plain = match slots.filter(|slots| slots.len() < IDS_AT_ONCE) {
            Some(slots) => format!("slot IN ({})", list(slots.iter().chain([&first]))),
            None => format!("slot BETWEEN {} AND {}", span.0.start / SLOT_S, span.0.end / SLOT_S),
        };
        format!("({plain} OR slot BETWEEN {first} AND {last}) AND {attempts}")
    }

    pub fn profile(&self, span_ns: Range<i64>, filter: Filter, detail: &Detail) -> Result<Profile> {
        let has_stacks = detail.stacks || !filter.focus.is_empty() || !filter.ignore.is_empty();
        let question = self.question(&span_ns, filter, true)?;
        let (coverage, slots) = self.coverage(&question)?;
        let (database, columns) = (&self.client.database, detail.columns());
        let key = columns.as_ref().map(|columns| format!("cityHash64({})", list(columns)));
        let (join, group) = match &key {
            Some(key) => {
                let threads = format!("{database}.threads WHERE {} GROUP BY id", question.threads);
                (
                    format!(
                        "ALL INNER JOIN (SELECT id AS thread, any({key}) AS kind FROM {threads}) AS t USING thread"
                    ),
                    "kind, ",
                )
            }
            None => (String::new(), ""),
        };
        let kind = if key.is_some() { "kind" } else { "toUInt64(0)" };
        let (samples, accepted) = (self.table("samples"), self.of_accepted_threads(&question));
        let chosen = format!("{} AND {accepted}", Self::chosen_samples(&question, Some(&slots)));

        let mut profile = Profile::covering(coverage);
        let rows: Vec<(u64, u64, u64, u64)>;
        let stacks = if has_stacks {
            rows = self.client.select(&format!(
                "SELECT {kind}, stack, sum(hits), sum(hits * period_ns) FROM {samples} AS s \
                 ARRAY JOIN stacks AS stack, counts AS hits {join} WHERE {chosen} GROUP BY {group}stack"
            ))?;
            self.stacks(&question.span, rows.iter().map(|row| row.1), &mut profile)?
        } else {
            rows = self.client.select(&format!(
                "SELECT {kind}, toUInt64(cut), sum(hits), sum(hits * period_ns) FROM {samples} AS s \
                 ARRAY JOIN [0, 1] AS cut, [toUInt64(samples - incomplete), incomplete] AS hits {join} \
                 WHERE {chosen} AND hits > 0 GROUP BY {group}cut"
            ))?;
            let function =
                profile.add_function(Function { kind: Kind::Marker.into(), ..Function::default() });
            let marker = profile.add_frame(Frame { function, file: String::new(), line: 0 });
            [(0, StackId::EMPTY), (1, profile.add_call(StackId::EMPTY, marker))].into_iter().collect()
        };
        let threads = match key.zip(columns) {
            Some((key, columns)) => {
                self.threads(&question, &key, &columns, rows.iter().map(|row| row.0), &mut profile)?
            }
            None => [(0, profile.add_thread(Thread::default()))].into_iter().collect(),
        };
        for (thread, stack, samples, ns) in rows {
            let (thread, stack) = threads.get(&thread).zip(stacks.get(&stack)).context(UNDEFINED)?;
            profile.add_samples(*thread, *stack, Weight { samples, ns });
        }
        Ok(question.selector.select_stacks(profile))
    }

    /// With the slots in which there are windows to read.
    fn coverage(&self, question: &Question) -> Result<(Coverage, Vec<u32>)> {
        let Question { span, attempts, selector, .. } = question;
        let (windows, [first, last]) = (self.table("windows"), span.hours());
        let Range { start, end } = span.0;
        let around: Vec<(u32, u32, u64)> = self.client.select(&format!(
            "SELECT min(start_s), max(end_s), countIf(has_waits = 0 AND start_s < {end} AND end_s > {start}) \
             FROM {windows} WHERE hour BETWEEN {} AND {}",
            first.saturating_sub(1),
            last + 1
        ))?;
        // One row for each reason of loss, and one without a reason for the windows themselves.
        let rows = self.client.select::<(String, u64, u32, u32, u64, u64, Vec<u32>)>(&format!(
            "SELECT reason, sum(lost), min(start_s), max(end_s), min(period_ns), sum(throttled), \
             groupUniqArrayIf(toUInt32(intDiv(start_s, {SLOT_S})), last_summed = 0) FROM {windows} \
             ARRAY JOIN arrayConcat([''], lost_reasons) AS reason, arrayConcat([toUInt64(0)], lost_counts) AS lost \
             WHERE hour BETWEEN {first} AND {last} AND {attempts} GROUP BY reason"
        ))?;
        let (earliest, latest, without_waits) = around.first().copied().unwrap_or_default();
        let (mut covered, mut slots) = (earliest.clamp(start, end)..latest.clamp(start, end), Vec::new());
        let mut coverage = Coverage::default();
        for (reason, lost, start, end, period_ns, throttled, plain) in rows {
            if reason.is_empty() {
                covered = covered.start.min(start)..covered.end.max(end);
                (coverage.period_ns, coverage.throttled, slots) = (period_ns, throttled, plain);
            } else {
                coverage.lost.insert(reason, lost);
            }
        }
        coverage.start_unix_ns = i64::from(covered.start) * SECOND;
        coverage.end_unix_ns = i64::from(covered.end) * SECOND;
        if selector.wants_waits() {
            coverage.measure = WALL.into();
            coverage.missing.extend((without_waits > 0).then(|| NO_WAITS.into()));
        }
        Ok((coverage, slots))
    }

    /// The rows of a table of definitions whose `key` is among `ids`, each once.
    fn look_up<Row: Take>(
        &self,
        from: &str,
        key: &str,
        columns: &[impl AsRef<str>],
        ids: impl Iterator<Item = u64>,
    ) -> Result<Vec<(u64, Row)>> {
        let mut ids: Vec<u64> = ids.collect::<HashSet<u64>>().into_iter().collect();
        // In order, so that each statement reads its own part of the table.
        ids.sort_unstable();
        let columns =
            list(columns.iter().zip(0..).map(|(column, at)| format!("any({}) AS c{at}", column.as_ref())));
        let mut rows = Vec::new();
        for ids in ids.chunks(IDS_AT_ONCE) {
            let statement = format!(
                "SELECT {key} AS wanted, {columns} FROM {from} AND {key} IN ({}) GROUP BY wanted",
                list(ids)
            );
            rows.extend(self.client.select(&statement)?);
        }
        Ok(rows)
    }

    fn stacks(
        &self,
        span: &Span,
        ids: impl Iterator<Item = u64>,
        profile: &mut Profile,
    ) -> Result<HashMap<u64, StackId>> {
        let from = |table: &str| format!("{} WHERE {}", self.table(table), span.in_weeks());
        let stacks = self.look_up::<Vec<u64>>(&from("stacks"), "id", &["frames"], ids)?;
        let columns = ["name", "module", "file", "first_line", "kind", "plumbing", "line_file", "line"];
        let frames = self.look_up::<(_, _, _, _, u8, u8, _, _)>(
            &from("frames"),
            "id",
            &columns,
            stacks.iter().flat_map(|row| &row.1).copied(),
        )?;
        let frames = frames.into_iter().map(
            |(id, (name, module, file, first_line, kind, plumbing, line_file, line))| {
                let (kind, plumbing) = (kind.into(), plumbing != 0);
                let function =
                    profile.add_function(Function { name, module, file, line: first_line, kind, plumbing });
                (id, profile.add_frame(Frame { function, file: line_file, line }))
            },
        );
        let frames: HashMap<u64, FrameId> = frames.collect();
        let stacks = stacks.into_iter().map(|(id, path)| {
            let call = |caller, frame| Some(profile.add_call(caller, *frames.get(frame)?));
            Ok((id, path.iter().try_fold(StackId::EMPTY, call).context(UNDEFINED)?))
        });
        stacks.collect()
    }

    fn threads(
        &self,
        question: &Question,
        key: &str,
        columns: &[String],
        ids: impl Iterator<Item = u64>,
        profile: &mut Profile,
    ) -> Result<HashMap<u64, ThreadId>> {
        let from = format!("{} WHERE {}", self.table("threads"), question.span.in_weeks());
        let rows = self.look_up::<(_, _, _, _, _, Vec<String>, Vec<String>)>(&from, key, columns, ids)?;
        let threads = rows.into_iter().map(|(id, (pid, tid, process_name, comm, name, keys, values))| {
            let labels = keys.into_iter().zip(values).collect();
            (
                id,
                profile.add_thread(Thread {
                    pid,
                    tid,
                    process_name,
                    comm,
                    name,
                    labels,
                    ..Thread::default()
                }),
            )
        });
        Ok(threads.collect())
    }

    /// Whole threads' time: the filter's patterns do not apply.
    pub fn timeline(&self, span_ns: Range<i64>, filter: Filter, step_ns: u64) -> Result<Timeline> {
        let least_s = schema::seconds(span_ns.end.saturating_sub(span_ns.start)) / MOST_STEPS;
        let step_s = (step_ns.div_ceil(SECOND as u64).min(1 << 30) as u32)
            .max(least_s)
            .max(1)
            .next_multiple_of(WINDOW_S);
        let question = self.question(&span_ns, filter, step_s.is_multiple_of(HOUR_S))?;
        let (step, fits) = (format!("intDiv(start_s, {step_s})"), format!("intDiv(end_s - 1, {step_s})"));
        let rows: Vec<(u32, u32, u64)> = self.client.select(&format!(
            "SELECT min(start_s), max(end_s), sum(samples * period_ns) FROM {} WHERE {} AND {} GROUP BY {step}, {fits}",
            self.table("samples"),
            Self::chosen_samples(&question, None),
            self.of_accepted_threads(&question),
        ))?;
        let mut steps = Steps::new(i64::from(step_s) * SECOND);
        rows.into_iter()
            .for_each(|(start, end, ns)| steps.add(i64::from(start) * SECOND..i64::from(end) * SECOND, ns));
        Ok(steps.finish())
    }
}

const UNDEFINED: &str =
    "ClickHouse has samples whose stack or thread it lacks: some of its data expired meanwhile, or is lost";
