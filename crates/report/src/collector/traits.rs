//! What a query needs to know of a stack, even if it cannot afford the stack.

use profiler_common::walk::WalkEnd;
use profiler_proto::v1::{FrameView, Kind};

use crate::filter::{Matches, Selector};
use crate::markers::is_marker_of;
use crate::view::shows;

/// From the widest to the narrowest.
const VIEWS: [FrameView; 3] = [FrameView::All, FrameView::Mixed, FrameView::Managed];

/// A function's, or those of all the functions on a stack.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Traits(u8);

impl Traits {
    /// A bit for each of [`VIEWS`] that shows it. A marker has none of them.
    const SHOWN: u8 = 0b111;
    const MARKER: u8 = 1 << 3;
    const FOLDED: u8 = 1 << 4;
    const FOCUS: u8 = 1 << 5;
    const IGNORE: u8 = 1 << 6;

    pub(super) fn of(name: &str, kind: Kind, is_plumbing: bool, selector: &Selector) -> Self {
        let Matches { focus, ignore } = selector.matches(name);
        let shown = VIEWS.iter().rfold(0, |bits, view| bits << 1 | u8::from(shows(*view, kind, is_plumbing)));
        let bits = [
            (shown, kind != Kind::Marker),
            (Self::MARKER, kind == Kind::Marker),
            (Self::FOLDED, is_marker_of(WalkEnd::TooManyStacks, name, kind)),
            (Self::FOCUS, focus),
            (Self::IGNORE, ignore),
        ];
        Self(bits.iter().filter(|(_, is_set)| *is_set).fold(0, |all, (bit, _)| all | bit))
    }

    pub(super) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(super) fn has_marker(self) -> bool {
        self.0 & Self::MARKER != 0
    }

    /// It had lost its callers before it was stored.
    pub(super) fn is_folded(self) -> bool {
        self.0 & Self::FOLDED != 0
    }

    pub(super) fn matches(self) -> Matches {
        Matches { focus: self.0 & Self::FOCUS != 0, ignore: self.0 & Self::IGNORE != 0 }
    }

    /// The set of views that show it.
    pub(super) fn views(self) -> Views {
        Views(self.0 & Self::SHOWN)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Views(u8);

impl Views {
    pub(super) const ALL: Self = Self(Traits::SHOWN);

    pub(super) fn only(view: FrameView) -> Self {
        Self(1 << VIEWS.iter().position(|each| *each == view).expect("every view is listed"))
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The frames that are a stack's leaf in one of these views, from the root's side. `nodes` goes from the leaf, and
    /// has each node's frame, that frame's traits, and the traits of the stack that ends there.
    pub(super) fn leaves<T>(mut self, nodes: impl Iterator<Item = (T, Traits, Traits)>) -> Vec<T> {
        let mut leaves = Vec::new();
        for (frame, own, stack) in nodes {
            self = self.and(stack.views());
            if !self.and(own.views()).is_empty() {
                leaves.insert(0, frame);
                self.0 &= !own.views().0;
            }
            if self.is_empty() {
                break;
            }
        }
        leaves
    }

    /// Whether one of these views has a stack's leaf further up than its last frame.
    pub(super) fn has_leaf_above(self, own: Traits, stack: Traits) -> bool {
        self.and(stack.views()) != self.and(own.views())
    }
}
