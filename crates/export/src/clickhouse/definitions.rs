//! From the ids in an answer to stacks and threads.

use std::panic::resume_unwind;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use profiler_report::{Frame, FrameId, Function, Profile, StackId, Thread, ThreadId};

use super::read::Fleet;
use super::rows::Take;
use super::sql::{IDS_AT_ONCE, Span, list};

const LOOK_UPS_AT_ONCE: usize = 4;
pub(crate) const UNDEFINED: &str =
    "ClickHouse has samples whose stack or thread it lacks: some of its data expired meanwhile, or is lost";

impl Fleet {
    /// The rows of a table of definitions whose `key` is among `ids`, each once.
    fn look_up<Row: Take + Send>(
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
        // One string is parsed far faster than as many numbers.
        let select = |ids: &[u64]| {
            self.client.select(&format!(
                "SELECT {key} AS wanted, {columns} FROM {from} AND {key} BETWEEN {} AND {} \
                 AND {key} IN (SELECT toUInt64(arrayJoin(splitByChar(',', '{}')))) GROUP BY wanted",
                ids[0],
                ids[ids.len() - 1],
                list(ids)
            ))
        };
        std::thread::scope(|scope| {
            let share = |ids: &[u64]| ids.chunks(IDS_AT_ONCE).map(select).collect::<Result<Vec<_>>>();
            let shares = ids.chunks(ids.len().div_ceil(LOOK_UPS_AT_ONCE).max(IDS_AT_ONCE));
            let askers: Vec<_> = shares.map(|ids| scope.spawn(move || share(ids))).collect();
            let mut rows = Vec::new();
            for asker in askers {
                rows.extend(asker.join().unwrap_or_else(|panic| resume_unwind(panic))?.into_iter().flatten());
            }
            Ok(rows)
        })
    }

    pub(crate) fn stacks(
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

    pub(crate) fn threads(
        &self,
        span: &Span,
        key: &str,
        columns: &[String],
        ids: impl Iterator<Item = u64>,
        profile: &mut Profile,
    ) -> Result<HashMap<u64, ThreadId>> {
        let from = format!("{} WHERE {}", self.table("threads"), span.in_weeks());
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
}
