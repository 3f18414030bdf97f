//! A builtin's name, from its own and its owner's.

use std::sync::Arc;

use bytemuck::Contiguous;
use profiler_common::record::CodePart;
use profiler_common::runtime::python::Owner;
use profiler_model::inspection::CodePartBytes;
use profiler_model::{Function, Kind};

use crate::call::{Call, Doubt};

const UNKNOWN_BUILTIN: &str = "[unknown builtin]";
/// From 3.11 each has an opcode of its own.
const SPECIALISED: [&str; 3] = ["len", "isinstance", "list.append"];
const INLINED: Doubt = Doubt::new("the interpreter inlines it once a call is warm, where no probe sees it");
const IN_FINALLY: Doubt = Doubt::new(
    "on CPython 3.8 a builtin's call is missed in a `finally` that is entered by a jump or an exception",
);

/// `owners_name` is a module's, or a type's `tp_name`.
pub(super) fn function(name: &str, owner: Owner, owners_name: &str) -> Function {
    if owner == Owner::Module {
        return Function::new(name, owners_name, Kind::Builtin);
    }
    let (module, class) = owners_name.rsplit_once('.').unwrap_or(("builtins", owners_name));
    Function::new(format!("{class}.{name}"), module, Kind::Builtin)
}

pub(super) fn of_parts(parts: &[Arc<CodePartBytes>]) -> Call {
    let named = || {
        let [name, owners_name] = [CodePart::Name, CodePart::File]
            .map(|kind| parts.iter().find(|part| part.header.part == kind as u32));
        let (header, owners_name) = (name?.header, String::from_utf8_lossy(&owners_name?.bytes));
        let owner = Owner::from_integer(header.first_line)?;
        let function = function(&String::from_utf8_lossy(&name?.bytes), owner, &owners_name);
        let is_specialised = function.module == "builtins" && SPECIALISED.contains(&&*function.name);
        let doubt = match header.minor_version {
            8 => Some(IN_FINALLY),
            11.. if is_specialised => Some(INLINED),
            _ => None,
        };
        Some(Call { doubt, ..Call::new(function, 0) })
    };
    named().unwrap_or_else(|| Call::new(Function::new(UNKNOWN_BUILTIN, "", Kind::Builtin), 0))
}
