//! Hiding frames. A hidden frame's time goes to its caller, so no sample is dropped.

use profiler_proto::v1::{FrameView, Function, Kind};

use crate::profile::{Frame, Profile, StackId};

impl Profile {
    pub fn view(&self, view: FrameView) -> Self {
        let mut shown = Self::covering(self.coverage.clone());
        shown.copy_from(
            self,
            |_, _| true,
            |function| match view {
                FrameView::All => true,
                FrameView::Mixed => !function.plumbing,
                FrameView::Managed => {
                    !function.plumbing && !matches!(function.kind(), Kind::Native | Kind::Java | Kind::Kernel)
                }
            },
        );
        shown.name_empty_stacks(match view {
            FrameView::All => "[no frames]",
            FrameView::Mixed => "[runtime]",
            FrameView::Managed => "[no managed frames]",
        });
        shown
    }

    /// Every sample needs a leaf, or self times would not add up to the total.
    fn name_empty_stacks(&mut self, name: &str) {
        if self.samples.keys().all(|(_, stack)| *stack != StackId::EMPTY) {
            return;
        }
        let function = self.add_function(Function {
            name: name.into(),
            kind: Kind::Native.into(),
            ..Function::default()
        });
        let frame = self.add_frame(Frame { function, file: String::new(), line: 0 });
        let named = self.add_call(StackId::EMPTY, frame);
        for ((thread, stack), weight) in std::mem::take(&mut self.samples) {
            self.add_samples(thread, if stack == StackId::EMPTY { named } else { stack }, weight);
        }
    }
}
