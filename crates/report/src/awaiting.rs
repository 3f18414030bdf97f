//! The time of suspended tasks and greenlets. It is no thread's, so it is left out unless it is asked for, and is
//! told apart where it is in.

use profiler_model::State;
use profiler_proto::v1::{Coverage, Function, Kind, Thread};

use crate::label;
use crate::profile::Profile;
use crate::text::duration;

/// As `--by state` names it.
const ROOT: &str = "[awaiting]";

pub fn is_awaiting(thread: &Thread) -> bool {
    thread.labels.get(label::STATE).is_some_and(|state| state == State::Awaiting.name())
}

/// What was left out, and how to get it.
pub fn awaiting_note(coverage: &Coverage) -> Option<String> {
    let time = duration(coverage.awaiting_ns);
    (coverage.awaiting_ns > 0).then(|| match coverage.awaiting_is_unsaved {
        true => format!("the input was saved without {time} of suspended tasks' time: record with --async"),
        false => format!("{time} of suspended tasks' time is not shown: --async adds it"),
    })
}

impl Profile {
    /// The part of its total that is suspended tasks'.
    pub fn tasks_ns(&self) -> u64 {
        let are_awaiting: Vec<bool> = self.threads().map(is_awaiting).collect();
        let awaiting = self.samples().filter(|(thread, ..)| are_awaiting[thread.0 as usize]);
        awaiting.fold(0, |ns, (.., weight)| ns.saturating_add(weight.ns))
    }

    /// With a root on the stacks of suspended tasks, for a format that shows no states.
    pub fn under_awaiting(self) -> Self {
        if !self.threads().any(is_awaiting) {
            return self;
        }
        let root = || Function { name: ROOT.into(), ..Function::default() };
        self.under_roots(|thread| Vec::from_iter(is_awaiting(thread).then(root)))
    }

    /// For a profile that has been read from a file. Its labels say what that root does.
    pub(crate) fn into_saved(mut self) -> Self {
        self.coverage.awaiting_is_unsaved = self.coverage.awaiting_ns > 0;
        match self.texts.find(ROOT).filter(|_| self.threads().any(is_awaiting)) {
            Some(root) => {
                self.part(|_, _| true, |each| each.name != root || each.kind() != Kind::Unspecified)
            }
            None => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use profiler_proto::v1::{Filter, GroupBy, Mode, SortBy};

    use super::*;
    use crate::format::{pprof, table};
    use crate::testing::{flatten, profile_of};
    use crate::{Listing, Selector, WALL, input};

    /// Process 3 stands for a suspended task of process 1.
    fn server() -> Profile {
        let stacks = [(1, "loop get", 10), (3, "get sleep", 30), (3, "idle", 100)];
        let mut profile = profile_of(&stacks).with_threads(|thread| {
            let state = if thread.pid == 3 { State::Awaiting } else { State::WithGil };
            Thread { pid: 1, labels: [(label::STATE.into(), state.name().into())].into(), ..thread.clone() }
        });
        profile.coverage.measure = WALL.into();
        profile
    }

    fn selected(filter: Filter) -> Profile {
        Selector::new(filter).unwrap().select(&server())
    }

    fn wall() -> Filter {
        Filter { mode: Mode::Wall.into(), ..Filter::default() }
    }

    #[test]
    fn it_is_in_only_if_asked_for_and_is_noted_otherwise() {
        let state = |name: &str| vec![format!("state={name}")];
        for (filter, expected_ms) in [
            (wall(), [10, 0, 130]),
            (Filter { focus: "get".into(), ..wall() }, [10, 0, 30]),
            (Filter { pids: vec![2], ..wall() }, [0, 0, 0]),
            (Filter { labels: state("with-gil"), ..wall() }, [10, 0, 0]),
            (Filter { labels: state("awaiting"), ..wall() }, [130, 130, 0]),
            (Filter { awaiting: true, ..wall() }, [140, 130, 0]),
            (Filter { awaiting: true, mode: Mode::Cpu.into(), ..wall() }, [10, 0, 0]),
        ] {
            let profile = selected(filter.clone());
            let times = [profile.total().ns, profile.tasks_ns(), profile.coverage.awaiting_ns];
            assert_eq!(times.map(|ns| ns / 1_000_000), expected_ms, "{filter:?}");
            assert_eq!(profile.coverage.unfocused_ns, 0);
        }
    }

    #[test]
    fn a_table_gives_both_times() {
        let mut text = Vec::new();
        let listing = Listing::flat(&server(), &GroupBy::Process.into(), SortBy::Self_);
        table::write(&mut text, &listing, 9, 200).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert!(text.contains("10.0 ms of threads' time and 130.0 ms of suspended tasks' time"), "{text}");
        assert!(text.contains("awaiting 93%, on a CPU 7%"), "{text}");
    }

    #[test]
    fn a_file_has_a_root_for_other_tools_and_knows_what_it_lacks() {
        let saved = |profile: &Profile| {
            let mut bytes = Vec::new();
            pprof::write(&mut bytes, profile).unwrap();
            input::read(&bytes, None).unwrap()
        };
        let roots = |profile: &Profile| {
            let mut roots =
                Vec::from_iter(flatten(profile).into_iter().map(|each| each.stack[0].0.name.clone()));
            roots.sort();
            roots
        };
        assert_eq!(roots(&server().under_awaiting()), [ROOT, ROOT, "loop"]);
        assert_eq!(roots(&saved(&server().under_awaiting())), ["get", "idle", "loop"]);
        assert!(awaiting_note(&saved(&selected(wall())).coverage).unwrap().ends_with("record with --async"));
    }
}
