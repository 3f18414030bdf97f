//! GraalPy's Python functions, among the Java frames of its interpreter and of Truffle.

use profiler_model::bytes::until_nul;
use profiler_model::{Function, Kind};

use crate::call::Call;

const MACHINERY: [&str; 4] = ["com.oracle.truffle", "com.oracle.graal.python", "org.graalvm", "jdk.vm.ci"];
/// Each call of one of these runs one Python function.
const ROOTS: [&str; 2] = ["PBytecodeRootNode.execute", "PBytecodeGeneratorRootNode.execute"];
const INTERPRETED: &str = "[interpreted Python]";
const INLINED: &str = "[inlined Python]";

fn is_machinery(function: &Function) -> bool {
    MACHINERY.iter().any(|package| function.module.starts_with(package))
}

/// Whether code that was compiled from this method may be Truffle's compilation of a function.
pub(super) fn may_be_python(outermost: &Function) -> bool {
    is_machinery(outermost) && outermost.name.ends_with(".profiledPERoot")
}

/// Truffle names its compilations `<bytecode NAME at HASH>`, and adds more for a generator or a loop.
fn compiled_name(tail: &[u8]) -> Option<String> {
    const START: &[u8] = b"<bytecode ";
    let text = String::from_utf8_lossy(until_nul(&tail[memchr::memmem::rfind(tail, START)? + START.len()..]));
    let name = text.split([' ', '#']).next()?;
    Some(if text.contains(' ') { name } else { name.strip_suffix('>')? }.into())
}

/// `calls` are those of one frame, outermost first. `tail` is the end of its compilation, if Truffle's.
pub(super) fn rename(calls: Vec<Call>, tail: Option<&[u8]>) -> Vec<Call> {
    let python = |name: &str| {
        Call::new(Function { name: name.into(), kind: Kind::Python.into(), ..Function::default() }, 0)
    };
    let name = tail.and_then(compiled_name);
    // A loop's compilation runs inside the interpreted call, and so has no root of its own.
    let mut has_root = calls.iter().any(|call| call.function.name.ends_with(".executeOSR"));
    // The records of an inlined generator agree on no more than that it was resumed.
    let is_resuming = tail.is_some()
        && calls.last().is_some_and(|call| call.function.name.starts_with("GeneratorBuiltins$"));
    let mut renamed = Vec::from_iter(name.as_deref().map(python));
    for mut call in calls {
        let is_root = is_machinery(&call.function) && ROOTS.contains(&&*call.function.name);
        call.function.plumbing = is_machinery(&call.function);
        renamed.push(call);
        match tail {
            None if is_root => renamed.push(python(INTERPRETED)),
            Some(_) if is_root && (std::mem::replace(&mut has_root, true) || name.is_none()) => {
                renamed.push(python(INLINED))
            }
            _ => {}
        }
    }
    renamed.extend(is_resuming.then(|| python(INLINED)));
    renamed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(methods: &[&str], tail: Option<&[u8]>) -> Vec<String> {
        let calls = methods.iter().map(|name| {
            let module = if name.starts_with("Map") { "java.util" } else { "com.oracle.graal.python.nodes" };
            Call::new(Function { name: (*name).into(), module: module.into(), ..Function::default() }, 0)
        });
        rename(calls.collect(), tail)
            .into_iter()
            .filter(|call| !call.function.plumbing)
            .map(|call| call.function.name)
            .collect()
    }

    #[test]
    fn each_python_call_is_one_frame_and_none_takes_a_neighbours_name() {
        let methods = ["T.profiledPERoot", ROOTS[0], "N.call", ROOTS[0], "Map.get"];
        assert_eq!(shown(&methods, None), [INTERPRETED, INTERPRETED, "Map.get"]);
        assert_eq!(shown(&methods, Some(b"\x01<bytecode fib at 330fab72>#2\0")), ["fib", INLINED, "Map.get"]);
        assert_eq!(shown(&methods[..2], Some(b"<bytecode <module> at 1f>\0")), ["<module>"]);
    }
}
