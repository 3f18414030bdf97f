//! What CPython does apart from running the program, known by the native functions that lead there.

use profiler_proto::v1::{Function, Kind};

use crate::markers::lacks_symbol;
use crate::symbols::FunctionRef;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Start,
    Shutdown,
    Collector,
    /// The interpreter's entry, which all else lies under. It is shown only where nothing more is known.
    Other,
}

impl Phase {
    pub(crate) const ALL: [Self; 4] = [Self::Start, Self::Shutdown, Self::Collector, Self::Other];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Start => "[interpreter start]",
            Self::Shutdown => "[interpreter shutdown]",
            Self::Collector => "[garbage collector]",
            Self::Other => "[interpreter]",
        }
    }

    pub(crate) fn function(self) -> Function {
        Function::new(self.name(), "", Kind::Native)
    }

    /// The phase that a function begins. Those whose names begin with `Py` are exported, so a stripped build has them.
    pub(crate) fn of(function: FunctionRef) -> Option<Self> {
        if function.kind() != Kind::Native {
            return None;
        }
        if !function.plumbing {
            // A profile may have been saved in a view.
            return Self::ALL.into_iter().find(|phase| phase.name() == function.name);
        }
        Some(match function.name {
            "Py_Initialize"
            | "Py_InitializeEx"
            | "Py_InitializeFromConfig"
            | "Py_InitializeFromInitConfig"
            | "Py_NewInterpreter"
            | "Py_NewInterpreterFromConfig"
            | "Py_PreInitialize"
            | "_Py_PreInitializeFromPyArgv"
            | "pymain_init" => Self::Start,
            "Py_Finalize" | "Py_FinalizeEx" | "Py_EndInterpreter" | "_Py_Finalize" | "pymain_free" => {
                Self::Shutdown
            }
            "PyGC_Collect"
            | "_PyGC_Collect"
            | "_PyGC_CollectNoFail"
            | "_Py_RunGC"
            | "collect"
            | "collect_with_callback"
            | "gc_collect_main"
            | "gc_collect_with_callback" => Self::Collector,
            "Py_BytesMain" | "Py_Main" | "Py_RunMain" | "pymain_main" | "t_bootstrap" | "thread_run" => {
                Self::Other
            }
            _ => return None,
        })
    }
}

/// The collector's functions are not exported. In a stripped build it is such a frame, in a thread whose state is `gc`.
pub(crate) fn may_be_collector(function: FunctionRef) -> bool {
    function.plumbing && lacks_symbol(function)
}

/// Stands for any function that [`may_be_collector`].
pub(crate) fn nameless_plumbing() -> Function {
    Function { plumbing: true, ..Function::unnamed("", profiler_model::FileOffset(0)) }
}
