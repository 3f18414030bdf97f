//! A line on the terminal that shows that something slow is under way. It goes when it is dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

/// Nothing is drawn for work that ends sooner.
const QUIET: Duration = Duration::from_millis(400);
const BAR: usize = 24;

/// `length` is how long it will take, if that is known.
pub(crate) fn show(doing: &'static str, length: Option<Duration>) -> ProgressBar {
    let line = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let elapsed = state.elapsed();
        let _ = match length {
            _ if elapsed < QUIET => Ok(()),
            None => write!(out, "{doing}… {} s", elapsed.as_secs()),
            Some(length) => {
                let done = "━".repeat((elapsed.div_duration_f64(length).min(1.0) * BAR as f64) as usize);
                write!(out, "{doing} {done:┄<BAR$} {} s of {:.0} s", elapsed.as_secs(), length.as_secs_f64())
            }
        };
    };
    let style = ProgressStyle::with_template("{line}").expect("the template is fixed").with_key("line", line);
    let progress = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    if !progress.is_hidden() {
        progress.enable_steady_tick(Duration::from_millis(200));
    }
    progress
}
