//! A profile's functions and frames: packed as it stores them, and borrowed as it gives them.

use profiler_model::{Function, FunctionId, Kind};

use crate::dense::Dense;
use crate::texts::{TextId, Texts};

/// A [`Function`] whose text is borrowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FunctionRef<'a> {
    pub name: &'a str,
    pub module: &'a str,
    pub file: &'a str,
    pub line: u32,
    pub kind: i32,
    pub plumbing: bool,
}

impl FunctionRef<'_> {
    pub fn kind(&self) -> Kind {
        Kind::try_from(self.kind).unwrap_or(Kind::Unspecified)
    }
}

impl<'a> From<&'a Function> for FunctionRef<'a> {
    fn from(Function { name, module, file, line, kind, plumbing }: &'a Function) -> Self {
        Self { name, module, file, line: *line, kind: *kind, plumbing: *plumbing }
    }
}

impl From<FunctionRef<'_>> for Function {
    fn from(FunctionRef { name, module, file, line, kind, plumbing }: FunctionRef) -> Self {
        Self { name: name.into(), module: module.into(), file: file.into(), line, kind, plumbing }
    }
}

/// A [`profiler_model::Frame`] whose text is borrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameRef<'a> {
    pub function: FunctionId,
    /// Empty unless the line lies in another file than the function's.
    pub file: &'a str,
    pub line: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PackedFunction {
    pub(crate) name: TextId,
    pub(crate) module: TextId,
    pub(crate) file: TextId,
    pub(crate) line: u32,
    pub(crate) kind: i32,
    pub(crate) plumbing: bool,
}

impl PackedFunction {
    pub(crate) fn of(function: FunctionRef, mut number: impl FnMut(&str) -> TextId) -> Self {
        let FunctionRef { name, module, file, line, kind, plumbing } = function;
        Self { name: number(name), module: number(module), file: number(file), line, kind, plumbing }
    }

    #[inline]
    pub(crate) fn unpack(self, texts: &Texts) -> FunctionRef<'_> {
        let Self { name, module, file, line, kind, plumbing } = self;
        FunctionRef {
            name: texts.get(name),
            module: texts.get(module),
            file: texts.get(file),
            line,
            kind,
            plumbing,
        }
    }

    /// With the numbers that its texts have elsewhere.
    pub(crate) fn renumbered(self, mut new: impl FnMut(TextId) -> TextId) -> Self {
        Self { name: new(self.name), module: new(self.module), file: new(self.file), ..self }
    }

    pub(crate) fn kind(&self) -> Kind {
        Kind::try_from(self.kind).unwrap_or(Kind::Unspecified)
    }
}

impl Dense for PackedFunction {
    fn slot(&self) -> usize {
        self.name.index()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PackedFrame {
    pub(crate) function: FunctionId,
    pub(crate) file: TextId,
    pub(crate) line: u32,
}

impl Dense for PackedFrame {
    fn slot(&self) -> usize {
        self.function.0 as usize
    }
}
