//! What a query needs to know of a stack, even if it cannot afford the stack.

use profiler_common::walk::WalkEnd;
use profiler_proto::v1::{FrameView, Kind};

use crate::filter::{Matches, Selector};
use crate::markers::is_marker_of;
use crate::phase::{Phase, may_be_collector};
use crate::symbols::FunctionRef;
use crate::view::shows;

const VIEWS: [FrameView; 4] = [FrameView::All, FrameView::Mixed, FrameView::Managed, FrameView::App];

/// A function's, or those of all the functions on a stack.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Traits(u16);

impl Traits {
    /// A bit for each of [`VIEWS`] that shows it. A marker has none of them.
    const SHOWN: u16 = 0b1111;
    const MARKER: u16 = 1 << 4;
    const FOLDED: u16 = 1 << 5;
    const FOCUS: u16 = 1 << 6;
    const FOCUS_MODULE: u16 = 1 << 7;
    const IGNORE: u16 = 1 << 8;
    const PHASE: u16 = 1 << 9;
    const NOT_PLUMBING: u16 = 1 << 10;
    /// A stack has it only from the plumbing at its end.
    const MAY_BE_COLLECTOR: u16 = 1 << 11;
    /// Its handler is wanted. A stack does not have it from its caller.
    const ENDPOINT: u16 = 1 << 12;

    pub(super) fn of(function: FunctionRef, selector: &Selector) -> Self {
        let (name, kind) = (function.name, function.kind());
        let Matches { focus, focus_module, ignore, .. } = selector.matches(function);
        let shown = VIEWS.iter().rfold(0, |bits, view| bits << 1 | u16::from(shows(*view, function)));
        let bits = [
            (shown, kind != Kind::Marker),
            (Self::MARKER, kind == Kind::Marker),
            (Self::FOLDED, is_marker_of(WalkEnd::TooManyStacks, name, kind)),
            (Self::FOCUS, focus),
            (Self::FOCUS_MODULE, focus_module),
            (Self::IGNORE, ignore),
            (Self::PHASE, Phase::of(function).is_some()),
            (Self::NOT_PLUMBING, !function.plumbing),
            (Self::MAY_BE_COLLECTOR, may_be_collector(function)),
        ];
        Self(bits.iter().filter(|(_, is_set)| *is_set).fold(0, |all, (bit, _)| all | bit))
    }

    /// A stack's, once it has called a function.
    pub(super) fn with(self, callee: Self) -> Self {
        let ended = if callee.has(Self::NOT_PLUMBING) { Self::MAY_BE_COLLECTOR } else { 0 };
        Self(self.0 & !ended | callee.0)
    }

    pub(super) fn with_endpoint(self, is_wanted: bool) -> Self {
        Self(if is_wanted { self.0 | Self::ENDPOINT } else { self.0 & !Self::ENDPOINT })
    }

    fn has(self, bit: u16) -> bool {
        self.0 & bit != 0
    }

    pub(super) fn begins_phase(self) -> bool {
        self.has(Self::PHASE)
    }

    pub(super) fn may_be_collector(self) -> bool {
        self.has(Self::MAY_BE_COLLECTOR)
    }

    pub(super) fn has_marker(self) -> bool {
        self.has(Self::MARKER)
    }

    /// It had lost its callers before it was stored.
    pub(super) fn is_folded(self) -> bool {
        self.has(Self::FOLDED)
    }

    pub(super) fn matches(self) -> Matches {
        let [focus, focus_module, ignore, endpoint] =
            [Self::FOCUS, Self::FOCUS_MODULE, Self::IGNORE, Self::ENDPOINT].map(|bit| self.has(bit));
        Matches { focus, focus_module, ignore, endpoint }
    }

    /// The set of views that show it.
    pub(super) fn views(self) -> Views {
        Views(self.0 & Self::SHOWN)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Views(u16);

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
