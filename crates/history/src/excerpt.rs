//! The quick way to read a small part of a large file, such as one service or the last minute.
//!
//! Decoding all of a file's definitions takes most of such a query's time. So the counts are read first, and only the
//! definitions that they use are decoded, numbered anew.

use std::collections::VecDeque;

use profiler_report::collector::{Batch, Catalog};

use crate::counts::Counts;
use crate::definitions::EncodedRow;
use crate::encoded::Encoded;
use crate::error::{Error, Result};
use crate::file::{HistoryFile, Window};
use crate::query::Query;

/// More samples than this, of all threads, use too much of a file for an excerpt to be quicker.
const FEW_SAMPLES: i64 = 100_000;
/// Locking a file takes longer than reading a small row. The writer waits for this many at most.
const ROWS_AT_ONCE: usize = 32;
/// What each takes on its way into the catalog, without its text.
const STACK_BYTES: usize = 64;
const FRAME_BYTES: usize = 96;
const FUNCTION_BYTES: usize = 256;

pub(crate) struct Excerpt {
    pub(crate) catalog: Catalog,
    /// Those of each window in turn, by the catalog's numbers.
    pub(crate) counts: VecDeque<Counts>,
    /// What those take.
    pub(crate) counts_bytes: usize,
}

/// A set of a file's numbers.
struct Marks(Vec<u64>);

impl Marks {
    fn among(len: usize) -> Self {
        Self(vec![0; len.div_ceil(64)])
    }

    fn add(&mut self, number: u32) -> Result<()> {
        let Some(word) = self.0.get_mut(number as usize / 64) else { return Err(Error::Damaged) };
        *word |= 1 << (number % 64);
        Ok(())
    }

    fn has(&self, number: usize) -> bool {
        self.0[number / 64] >> (number % 64) & 1 == 1
    }

    fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// In order.
    fn numbers(&self) -> impl Iterator<Item = usize> {
        self.0.iter().zip((0..).step_by(64)).flat_map(|(word, first)| {
            let rests = std::iter::successors(Some(*word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|rest| *rest != 0).map(move |rest| first + rest.trailing_zeros() as usize)
        })
    }

    /// Gives, for one of its numbers, how many smaller ones it has.
    fn ranks(&self) -> impl Fn(u32) -> u32 {
        let sums = self.0.iter().scan(0, |sum, word| Some(std::mem::replace(sum, *sum + word.count_ones())));
        let sums: Vec<u32> = sums.collect();
        move |number| {
            let word = number as usize / 64;
            sums[word] + (self.0[word] & ((1 << (number % 64)) - 1)).count_ones()
        }
    }
}

struct Reader<'a> {
    file: &'a HistoryFile,
    query: &'a Query<'a>,
    most_bytes: usize,
    excerpt: Excerpt,
    rows: Vec<EncodedRow>,
    /// What those take, and what is made of them.
    row_bytes: usize,
    /// The next window's, while the rows that it needs are read.
    waiting: Option<Vec<u8>>,
}

impl Excerpt {
    pub(crate) fn empty(catalog: Catalog) -> Self {
        Self { catalog, counts: VecDeque::new(), counts_bytes: 0 }
    }

    /// `None` if it would not be small or meets damage. The ordinary reading deals with both.
    pub(crate) fn read(
        file: &HistoryFile,
        windows: &VecDeque<&Window>,
        query: &Query,
        catalog: Catalog,
        most_bytes: usize,
    ) -> Result<Option<Self>> {
        let samples = windows.iter().fold(0, |sum, window| window.samples.saturating_add(sum));
        if !query.selector.chooses_threads() && samples > FEW_SAMPLES {
            return Ok(None);
        }
        let excerpt = Self::empty(catalog);
        let mut reader =
            Reader { file, query, most_bytes, excerpt, rows: Vec::new(), row_bytes: 0, waiting: None };
        match reader.read_windows(windows).and_then(|()| reader.define()) {
            Ok(()) => Ok(Some(reader.excerpt)),
            Err(Error::TooLarge | Error::Damaged) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Reader<'_> {
    /// What outlasts the reading must leave most of the memory to the profile.
    fn check_size(&self, more_bytes: usize) -> Result<()> {
        let lasting = self.excerpt.counts_bytes + self.excerpt.catalog.bytes();
        let fits = lasting <= self.most_bytes / 3 && lasting + self.row_bytes + more_bytes <= self.most_bytes;
        if fits { Ok(()) } else { Err(Error::TooLarge) }
    }

    fn read_windows(&mut self, windows: &VecDeque<&Window>) -> Result<()> {
        let file = self.file;
        while self.excerpt.counts.len() < windows.len() {
            self.query.check_cancelled()?;
            file.read_together(|| {
                (0..ROWS_AT_ONCE).try_for_each(|_| match windows.get(self.excerpt.counts.len()) {
                    Some(window) => self.read_one_row(window),
                    None => Ok(()),
                })
            })?;
        }
        Ok(())
    }

    /// A window's counts, or the next row of definitions if they need that.
    fn read_one_row(&mut self, window: &Window) -> Result<()> {
        let bytes = self.waiting.take().map_or_else(|| self.file.encoded_counts(window.id), Ok)?;
        let catalog = &mut self.excerpt.catalog;
        if Counts::definitions_of(&bytes)? > self.rows.len() as i64 {
            self.waiting = Some(bytes);
            let row = EncodedRow::of(
                self.file.encoded_definitions(self.rows.len() as i64 + 1)?.ok_or(Error::Damaged)?,
            )?;
            row.define_threads(catalog, self.query.selector)?;
            self.row_bytes += self.rows.push_mut(row).bytes();
        } else {
            let counts = Counts::decode(&bytes, |thread| !catalog.is_unwanted(thread))?;
            self.excerpt.counts_bytes += 2 * size_of::<Counts>() + counts.bytes();
            self.excerpt.counts.push_back(counts);
        }
        self.check_size(0)
    }

    /// Gives the catalog what the counts use, and the counts its numbers.
    fn define(&mut self) -> Result<()> {
        let total = |len: fn(&EncodedRow) -> usize| self.rows.iter().map(len).sum::<usize>();
        // The empty stack is number 0, and stays so.
        let [mut functions, mut frames, mut stacks] =
            [total(|row| row.functions().1), total(|row| row.frames().1), 1 + total(|row| row.leaves().1)]
                .map(Marks::among);
        stacks.add(0)?;
        for thread in self.excerpt.counts.iter().flat_map(|counts| &counts.threads) {
            thread.stacks().try_for_each(|(stack, _)| stacks.add(stack))?;
        }
        let callers = self.callers(&mut stacks)?;
        let mut bytes = STACK_BYTES * callers.len();
        self.check_size(bytes)?;
        let leaves = Self::pick(
            &self.rows,
            stacks.numbers().skip(1).map(|stack| stack - 1),
            EncodedRow::leaves,
            Encoded::skip_numbers,
            Encoded::number,
        )?;
        leaves.iter().try_for_each(|leaf| frames.add(*leaf))?;
        bytes += FRAME_BYTES * frames.len();
        self.check_size(bytes)?;
        let mut batch = Batch {
            frames: Self::pick(
                &self.rows,
                frames.numbers(),
                EncodedRow::frames,
                EncodedRow::skip_frames,
                Encoded::take,
            )?,
            ..Batch::default()
        };
        batch.frames.iter().try_for_each(|(function, ..)| functions.add(*function))?;
        bytes += FUNCTION_BYTES * functions.len();
        self.check_size(bytes)?;
        batch.functions = Self::pick(
            &self.rows,
            functions.numbers(),
            EncodedRow::functions,
            EncodedRow::skip_functions,
            EncodedRow::take_function,
        )?;
        self.check_size(
            bytes + 2 * batch.functions.iter().map(|function| function.name.len()).sum::<usize>(),
        )?;

        let [function_rank, frame_rank, stack_rank] = [&functions, &frames, &stacks].map(Marks::ranks);
        batch.frames.iter_mut().for_each(|(function, ..)| *function = function_rank(*function));
        batch.leaves = leaves.into_iter().map(frame_rank).collect();
        batch.caller_distances =
            callers.into_iter().rev().zip(0..).map(|(caller, before)| before - stack_rank(caller)).collect();
        self.excerpt.catalog.define(&batch, self.query.selector)?;
        for counts in &mut self.excerpt.counts {
            counts.definitions = 0;
            counts.threads.iter_mut().for_each(|thread| thread.renumber(&stack_rank));
        }
        self.check_size(0)
    }

    /// Marks the callers of the marked stacks, to their roots. Gives the caller of each, from the last.
    fn callers(&self, stacks: &mut Marks) -> Result<Vec<u32>> {
        let (mut callers, mut distances) = (Vec::new(), Vec::new());
        let mut before = self.rows.iter().map(|row| row.leaves().1).sum::<usize>();
        for row in self.rows.iter().rev() {
            self.check_size(STACK_BYTES * callers.len())?;
            let (mut encoded, len) = row.caller_distances();
            before -= len;
            distances.clear();
            for _ in 0..len {
                distances.push(encoded.number()?);
            }
            for (offset, distance) in distances.iter().enumerate().rev() {
                if stacks.has(before + offset + 1) {
                    let caller = ((before + offset) as u32).checked_sub(*distance).ok_or(Error::Damaged)?;
                    stacks.add(*callers.push_mut(caller))?;
                }
            }
        }
        Ok(callers)
    }

    /// Decodes the items with those numbers, which rise, of a list that goes on from row to row.
    fn pick<'a, T>(
        rows: &'a [EncodedRow],
        numbers: impl Iterator<Item = usize>,
        list: impl Fn(&'a EncodedRow) -> (Encoded<'a>, usize),
        skip: impl Fn(&mut Encoded<'a>, usize) -> Result<()>,
        take: impl Fn(&mut Encoded<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (mut rows, mut encoded, mut next, mut end) = (rows.iter(), Encoded(&[]), 0, 0);
        let items = numbers.map(|number| {
            while number >= end {
                let (start, len) = list(rows.next().ok_or(Error::Damaged)?);
                (encoded, next, end) = (start, end, end + len);
            }
            skip(&mut encoded, number - std::mem::replace(&mut next, number + 1))?;
            take(&mut encoded)
        });
        items.collect()
    }
}
