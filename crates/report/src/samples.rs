//! The weight of each thread on each stack, in the order in which they came.

use profiler_model::{StackId, Weight};

use crate::dense::{Dense, DenseSet, INDEX_BYTES};

/// With its place in the index.
pub(crate) const SAMPLE_BYTES: usize = size_of::<(ThreadId, StackId, Weight)>() + INDEX_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadId(pub(crate) u32);

impl Dense for (ThreadId, StackId) {
    fn slot(&self) -> usize {
        self.1.index()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Samples {
    keys: DenseSet<(ThreadId, StackId)>,
    pub(crate) weights: Vec<Weight>,
}

impl Samples {
    pub(crate) fn add(&mut self, thread: ThreadId, stack: StackId, weight: Weight) {
        match self.weights.get_mut(self.keys.insert((thread, stack)) as usize) {
            Some(sum) => *sum += weight,
            None => self.weights.push(weight),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.weights.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.keys.bytes() + size_of_val(&self.weights[..])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ThreadId, StackId, Weight)> {
        self.keys.iter().zip(&self.weights).map(|((thread, stack), weight)| (*thread, *stack, *weight))
    }

    /// Each key, and the weight of each.
    pub(crate) fn into_parts(self) -> (Vec<(ThreadId, StackId)>, Vec<Weight>) {
        (self.keys.into_items(), self.weights)
    }
}
