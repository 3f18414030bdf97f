//! Reading a file's definitions into a catalog: all of them, or as many as there is room for.

use foldhash::HashMap;
use profiler_report::Selector;
use profiler_report::collector::{Catalog, Detail, Limit};

use crate::counts::Counts;
use crate::definitions::Definitions;
use crate::error::{Error, Result, unless_damaged};
use crate::file::{HistoryFile, decode};

pub(crate) struct Loader {
    pub(crate) catalog: Catalog,
    rows: i64,
    is_cut_short: bool,
    /// What the largest row took while it was read.
    pub(crate) row_bytes: usize,
}

impl Loader {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self { catalog, rows: 0, is_cut_short: false, row_bytes: 0 }
    }

    pub(crate) fn has(&self, row: i64) -> bool {
        row <= self.rows
    }

    /// Whether reading on may bring that row.
    pub(crate) fn lacks(&self, row: i64) -> bool {
        !self.has(row) && !self.is_cut_short
    }

    /// A window's, without the samples of threads that are known to be unwanted.
    pub(crate) fn counts(&self, file: &HistoryFile, id: i64) -> Result<Counts> {
        Counts::decode(&file.encoded_counts(id)?, |thread| !self.catalog.is_unwanted(thread))
    }

    pub(crate) fn read_row(&mut self, file: &HistoryFile, selector: &Selector) -> Result<()> {
        let bytes = unless_damaged(file.encoded_definitions(self.rows + 1))?.flatten();
        let row = bytes.as_deref().and_then(|bytes| decode::<Definitions<&str>>(bytes).ok());
        let Some(mut row) = row else {
            self.is_cut_short = true;
            return Ok(());
        };
        self.row_bytes = self.row_bytes.max(bytes.as_ref().map_or(0, Vec::len) + row.borrowed_bytes());
        for thread in std::mem::take(&mut row.threads) {
            thread.define(&mut self.catalog, selector);
        }
        self.is_cut_short = self.catalog.define(&row.into_batch(), selector).is_err();
        self.rows += i64::from(!self.is_cut_short);
        Ok(())
    }

    /// Makes the catalog hold, within a limit, what those windows use of the rows that were read. If that does not fit,
    /// the processes that need most lose detail. `windows` gives their ids, or an error to end with.
    pub(crate) fn select(
        &mut self,
        file: &HistoryFile,
        selector: &Selector,
        Limit { bytes: most_bytes, may_fold }: Limit,
        windows: impl Iterator<Item = Result<i64>> + Clone,
    ) -> Result<()> {
        let mut details = HashMap::<u32, Detail>::default();
        loop {
            self.catalog.hold_none();
            let mut needs = HashMap::<u32, usize>::default();
            for id in windows.clone() {
                for counts in
                    unless_damaged(self.counts(file, id?))?.iter().flat_map(|counts| &counts.threads)
                {
                    // The reading that follows tells of damage.
                    let Ok(Some(pid)) = self.catalog.pid(counts.thread) else { continue };
                    let detail = details.get(&pid).copied().unwrap_or(Detail::Stacks);
                    let added = counts.stacks().map(|(stack, _)| self.catalog.want(stack, detail, selector));
                    *needs.entry(pid).or_default() += added.sum::<usize>();
                }
            }
            let mut needs: Vec<_> = needs.into_iter().map(|(pid, need)| (need, pid)).collect();
            let total: usize = needs.iter().map(|(need, _)| need).sum();
            if total == 0
                || total * Catalog::SELECTED_STACK_BYTES <= most_bytes && self.load(file, most_bytes)?
            {
                return Ok(());
            }
            if !may_fold {
                return Err(Error::TooLarge);
            }
            needs.sort_unstable();
            let mut rest = total;
            while rest > total / 2
                && let Some((need, pid)) = needs.pop()
            {
                let detail = details.entry(pid).or_insert(Detail::Stacks);
                (*detail, rest) = (detail.lowered(), rest - need);
            }
        }
    }

    /// False if what is wanted does not fit.
    fn load(&mut self, file: &HistoryFile, most_bytes: usize) -> Result<bool> {
        for row in (1..=self.rows).rev() {
            let bytes = file.encoded_definitions(row)?.ok_or(Error::Damaged)?;
            if !self.catalog.select(&decode::<Definitions<&str>>(&bytes)?.into_batch(), most_bytes)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
