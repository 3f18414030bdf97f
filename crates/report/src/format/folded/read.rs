use bytemuck::Contiguous;
use profiler_common::walk::WalkEnd;
use profiler_proto::v1::{Coverage, Kind, Thread, Unit};

use crate::format::budget::{Budget, MAX_DEPTH, RECORD_BYTES};
use crate::format::language::kind_by_file;
use crate::profile::{Corrupt, FrameId, Profile, StackBuilder, ThreadId, Weight};
use crate::symbols::{FrameRef, FunctionRef};
use crate::texts::{TextId, Texts};

/// A kilobyte for each frame of the deepest stack.
const MAX_LINE_BYTES: usize = MAX_DEPTH << 10;
/// Roughly the memory of a frame and its function, less their text.
const FRAME_BYTES: usize = 128;

/// The text is `start` and then the `rest`, cut anywhere.
pub(crate) fn read(
    start: String,
    rest: impl Iterator<Item = Result<String, Corrupt>>,
    budget: &Budget,
) -> Result<Profile, Corrupt> {
    let mut profile = Profile::covering(coverage(&start)?);
    let thread = profile.add_thread(Thread::default());
    let (labels, frames, path, builder) = Default::default();
    let mut reader = Reader {
        profile,
        budget,
        thread,
        labels,
        frames,
        path,
        builder,
        lines: 0,
        stacks: 0,
        with_two_counts: 0,
    };
    let mut unread = String::new();
    for piece in std::iter::once(Ok(start)).chain(rest) {
        let piece = piece?;
        // A CR at the very end may be half of a CRLF.
        let end = piece.strip_suffix('\r').unwrap_or(&piece).rfind(['\n', '\r']).map_or(0, |last| last + 1);
        if end > 0 {
            reader.add_lines(&(std::mem::take(&mut unread) + &piece[..end]))?;
        }
        if unread.len() + piece.len() - end > MAX_LINE_BYTES {
            return Err(Corrupt(format!("line {} is longer than 64 MiB", reader.lines + 1)));
        }
        unread += &piece[end..];
    }
    reader.add_lines(&unread)?;
    match reader.stacks {
        0 => Err(Corrupt("it is empty of stacks".into())),
        2.. if reader.with_two_counts == reader.stacks => {
            Err(Corrupt("each line has two counts: give the two profiles to `profctl diff`".into()))
        }
        _ => Ok(reader.profile),
    }
}

struct Reader<'a> {
    profile: Profile,
    budget: &'a Budget,
    thread: ThreadId,
    labels: Texts,
    /// For each label but the empty one.
    frames: Vec<FrameId>,
    /// The labels of the line that is being read.
    path: Vec<TextId>,
    builder: StackBuilder<TextId>,
    lines: usize,
    stacks: usize,
    with_two_counts: usize,
}

impl Reader<'_> {
    fn add_lines(&mut self, text: &str) -> Result<(), Corrupt> {
        // Old Macs end a line with CR alone.
        for line in text.lines().flat_map(|line| line.split('\r')).map(str::trim) {
            self.lines += 1;
            self.budget.spend(RECORD_BYTES)?;
            if !line.is_empty() && !line.starts_with("# ") {
                self.add_stack(line)?;
            }
        }
        Ok(())
    }

    /// Nothing tells a process's name from a frame, so one that begins a line is a frame.
    fn add_stack(&mut self, line: &str) -> Result<(), Corrupt> {
        let (labels, count) = split_count(line).ok_or_else(|| {
            let number = self.lines;
            Corrupt(format!(
                "it is not pprof, and line {number} is not a folded stack such as `main;work 12`"
            ))
        })?;
        self.stacks += usize::from(!labels.is_empty());
        self.with_two_counts += usize::from(split_count(labels).is_some());
        self.path.clear();
        for (depth, label) in labels.split(';').map(str::trim).filter(|label| !label.is_empty()).enumerate() {
            self.budget.check_stack(&self.profile, depth + 1)?;
            let likely = self.builder.likely_step(depth).filter(|likely| self.labels.get(*likely) == label);
            let label = likely.map_or_else(|| self.label(label), Ok)?;
            self.path.push(label);
        }
        let stack = self.builder.add(self.path.iter().copied(), |caller, label| {
            Ok::<_, Corrupt>(self.profile.add_call(caller, self.frames[label.index() - 1]))
        })?;
        let is_austins = self.profile.coverage.period_ns != 0;
        let (samples, ns) = if is_austins { (1, count.saturating_mul(1000)) } else { (count, count) };
        self.profile.add_samples(self.thread, stack, Weight { samples, ns });
        Ok(())
    }

    /// One that is new gets its frame.
    fn label(&mut self, label: &str) -> Result<TextId, Corrupt> {
        let id = self.labels.insert(label);
        if id.index() > self.frames.len() {
            self.budget.spend(FRAME_BYTES + 2 * label.len())?;
            let (function, line) = parse_label(label);
            let function = self.profile.add_function_ref(function);
            self.frames.push(self.profile.add_frame_ref(FrameRef { function, file: "", line }));
        }
        Ok(id)
    }
}

/// Austin says so in a header, and writes a line for each sample, with its microseconds.
fn coverage(text: &str) -> Result<Coverage, Corrupt> {
    let field = |name| text.lines().take(9).find_map(|line| line.strip_prefix(name)).map(str::trim);
    let interval_us = field("# austin:").and(field("# interval:")).and_then(|us| us.parse::<u32>().ok());
    let Some(period_ns) = interval_us.map(|us| u64::from(us.max(1)) * 1000) else {
        return Ok(Coverage { unit: Unit::Samples.into(), ..Coverage::default() });
    };
    match field("# mode:") {
        Some("cpu") => Ok(Coverage { period_ns, ..Coverage::default() }),
        Some("wall") => Ok(Coverage { period_ns, measure: "wall".into(), ..Coverage::default() }),
        _ => Err(Corrupt("of Austin's modes, only cpu and wall can be read".into())),
    }
}

fn split_count(line: &str) -> Option<(&str, u64)> {
    let (labels, count) = line.rsplit_once(char::is_whitespace).unwrap_or(("", line));
    Some((labels.trim_end(), count.strip_suffix(".0").unwrap_or(count).parse().ok()?))
}

/// A frame's function and line. Lines of one function are that function, however the tool wrote them.
fn parse_label(label: &str) -> (FunctionRef<'_>, u32) {
    let is_marker = |label: &str| {
        let mut ends = (WalkEnd::Truncated as u32..=WalkEnd::MAX_VALUE).filter_map(WalkEnd::from_integer);
        let reason = label.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        reason.is_some_and(|reason| ends.any(|end| reason == end.reason()))
    };
    let (label, kind) = match label.strip_suffix("_[k]") {
        Some(label) => (label, Some(Kind::Kernel)),
        None => (label, is_marker(label).then_some(Kind::Marker)),
    };
    let (name, file, line) = with_brackets(label).or_else(|| with_colons(label)).unwrap_or((label, "", 0));
    let kind = kind.or_else(|| kind_by_file(file)).unwrap_or_default().into();
    (FunctionRef { name, file, kind, ..FunctionRef::default() }, line)
}

fn split_line(place: &str) -> Option<(&str, u32)> {
    place.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?)))
}

/// `name (file:line)` or `name (file)`, as we and py-spy write it.
fn with_brackets(label: &str) -> Option<(&str, &str, u32)> {
    let (inside, mut open) = (label.strip_suffix(')')?, 1);
    let start = inside.rfind(|c| {
        open += i32::from(c == ')') - i32::from(c == '(');
        open == 0
    })?;
    let (name, place) = (inside[..start].strip_suffix(' ')?, &inside[start + 1..]);
    let is_file = (place.contains(['.', '/']) && !place.ends_with("...")) || place.starts_with('<');
    let (file, line) = split_line(place).or(is_file.then_some((place, 0)))?;
    Some((name, file, line))
}

/// `file:name:line`, as Tachyon and Austin write it.
fn with_colons(label: &str) -> Option<(&str, &str, u32)> {
    let (rest, line) = split_line(label)?;
    let (file, name) = rest.rsplit_once(':')?;
    (kind_by_file(file).is_some() && !name.is_empty()).then_some((name, file, line))
}

#[cfg(test)]
mod tests {
    use profiler_proto::v1::{GroupBy, SortBy};
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{any_samples, build, flatten, seeded};

    fn read(text: &str) -> Result<Profile, Corrupt> {
        super::read(text.into(), std::iter::empty(), &Budget::for_file_of(text.len()))
    }

    fn written(profile: &Profile) -> String {
        let mut out = Vec::new();
        super::super::write(&mut out, profile, true, usize::MAX).unwrap();
        String::from_utf8(out).unwrap()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn our_own_text_comes_back(samples in any_samples()) {
            let text = written(&build(&samples)) + "p 0\n";
            prop_assert_eq!(written(&read(&text).unwrap()), text);
        }

        #[test]
        fn text_may_be_cut_anywhere(text in "(a;b 1|é 2|c|\n|\r\n|\r){0,12}") {
            let pieces = text.chars().map(|each| Ok(each.to_string()));
            let cut = super::read(String::new(), pieces, &Budget::for_file_of(0));
            prop_assert_eq!(cut.map(|cut| flatten(&cut)).ok(), read(&text).map(|whole| flatten(&whole)).ok());
        }

        #[test]
        fn any_text_is_refused_or_adds_up(text in "([ab;: ()é.#\t\r]|py|_\\[k]| [0-9]{1,21}\n){0,40}") {
            if let Ok(profile) = read(&text) {
                let table = crate::table(&profile, GroupBy::Function, SortBy::Self_);
                prop_assert!(table.rows.iter().all(|row| row.cumul_ns <= table.total_ns));
            }
        }
    }

    #[test]
    fn a_label_gives_its_function_and_line() {
        for (label, expected) in [
            ("f (a b (copy)/x.py:3)", ("f", "a b (copy)/x.py", 3, Kind::Python)),
            ("f (wrapper) (m.pyx)", ("f (wrapper)", "m.pyx", 0, Kind::Cython)),
            ("f (wrapper)", ("f (wrapper)", "", 0, Kind::Unspecified)),
            ("g (int, ...)", ("g (int, ...)", "", 0, Kind::Unspecified)),
            ("app.py:K.m:7", ("K.m", "app.py", 7, Kind::Python)),
            ("vfs_read_[k]", ("vfs_read", "", 0, Kind::Kernel)),
            ("[truncated]", ("[truncated]", "", 0, Kind::Marker)),
        ] {
            let (function, line) = parse_label(label);
            assert_eq!((function.name, function.file, line, function.kind()), expected);
        }
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let load = |bytes: &[u8]| flatten(&crate::input::read(bytes, None).unwrap());
        let saved = "\u{feff}# notes\r\n\r\nmain;é\t2 \r\nmain 1";
        let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(
            [load(saved.as_bytes()), load(&utf16)],
            [(); 2].map(|()| load("main;é 2\nmain 1\n".as_bytes()))
        );
    }

    #[test]
    fn austins_counts_are_microseconds() {
        let profile =
            read("# austin: 3.7.0\n# interval: 100\n# mode: wall\n\nP1;a.py:f:2 150\nP1;a.py:f:3 110\n")
                .unwrap();
        assert_eq!(
            crate::Measure::of(&profile.coverage).total(2, profile.total().ns),
            "2 samples, 260 µs of wall time"
        );
    }

    #[test]
    fn what_is_not_a_count_is_refused() {
        let deep = format!("{} 1", "f;".repeat(MAX_DEPTH + 1));
        for (text, words) in [
            ("a 1\na;b", "line 2"),
            ("a 1,200", "line 1"),
            ("a -1", "line 1"),
            ("a 1 2\nb 3 4", "two counts"),
            ("1\n2", "empty"),
            (&deep, "65536"),
        ] {
            assert!(read(text).unwrap_err().to_string().contains(words), "{words}");
        }
    }
}
