//! Hiding frames. A hidden frame's time goes to its caller, so no sample is dropped.

use profiler_proto::v1::{FrameView, Function, Kind};

use crate::profile::{Profile, StackId};

pub(crate) fn shows(view: FrameView, kind: Kind, is_plumbing: bool) -> bool {
    match view {
        FrameView::All => true,
        FrameView::Mixed => !is_plumbing,
        FrameView::Managed => !is_plumbing && !matches!(kind, Kind::Native | Kind::Java | Kind::Kernel),
    }
}

/// Every sample needs a leaf, or self times would not add up to the total.
pub(crate) fn empty_stack(view: FrameView) -> Function {
    let name = match view {
        FrameView::All => "[no frames]",
        FrameView::Mixed => "[runtime]",
        FrameView::Managed => "[no managed frames]",
    };
    Function::new(name, "", Kind::Native)
}

impl Profile {
    pub fn view(&self, view: FrameView) -> Self {
        let mut shown = self.without_hidden(view);
        shown.name_empty_stacks(view);
        shown
    }

    /// The same, and its texts are not copied for a name that the view adds.
    pub fn into_view(self, view: FrameView) -> Self {
        let mut shown = self.without_hidden(view);
        drop(self);
        shown.name_empty_stacks(view);
        shown
    }

    fn without_hidden(&self, view: FrameView) -> Self {
        self.part(|_, _| true, |function| shows(view, function.kind(), function.plumbing))
    }

    fn name_empty_stacks(&mut self, view: FrameView) {
        if self.samples().all(|(_, stack, _)| stack != StackId::EMPTY) {
            return;
        }
        let named = self.add_root(empty_stack(view));
        for (thread, stack, weight) in std::mem::take(&mut self.samples).iter() {
            self.add_samples(thread, if stack == StackId::EMPTY { named } else { stack }, weight);
        }
    }
}
