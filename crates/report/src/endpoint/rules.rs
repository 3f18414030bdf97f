//! The table that says what each function is to a request's handler.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use profiler_model::mark::unmarked;
use profiler_proto::v1::Kind;
use wildmatch::WildMatch;

use crate::module_glob::ModuleGlob;
use crate::origin::{is_installed, is_standard_library};
use crate::state::is_task;
use crate::symbols::FunctionRef;

pub const MOST_RULES_BYTES: usize = 16 << 10;
/// Each is tried on every function that a query reads.
const MOST_GLOBS: usize = 256;

static BUILT_IN: LazyLock<Vec<Rule<Package>>> =
    LazyLock::new(|| parse(include_str!("rules.txt"), Package::new).expect("a test reads them"));

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// What it calls is a handler.
    Calls,
    /// What it calls may be one, or any other work. Under a handler it is none.
    Pool,
    /// It is one, whatever has called it.
    Handler,
    /// It is none, but what it calls may be.
    Skip,
    /// Neither it nor what it calls is one.
    Ignore,
    /// No rule names it.
    Plain,
}

const ROLES: [(&str, Role); 5] = [
    ("calls", Role::Calls),
    ("pool", Role::Pool),
    ("handler", Role::Handler),
    ("skip", Role::Skip),
    ("ignore", Role::Ignore),
];

/// Where a package lies.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    /// A hash of the path above it.
    pub(super) folder: u16,
    /// It is known only by a folder of its name. A project may have such a folder too, as in `/srv/flask/app.py`.
    pub(super) may_be_namesake: bool,
}

struct Rule<Module> {
    role: Role,
    modules: Vec<Module>,
    functions: Vec<FunctionGlob>,
}

/// Up to Python 3.10 a name lacks its class and the functions around it, so only the last part can be compared.
struct FunctionGlob {
    qualified: Option<WildMatch>,
    last: WildMatch,
    /// Its last part alone would match anything, or it is meant only for methods and nested functions.
    needs_qualifier: bool,
}

impl FunctionGlob {
    fn new(glob: &str) -> Self {
        let last = glob.rsplit_once('.').map(|(_, last)| last);
        Self {
            qualified: last.map(|_| WildMatch::new(glob)),
            last: WildMatch::new(last.unwrap_or(glob)),
            needs_qualifier: last == Some("*") || glob.starts_with("*."),
        }
    }

    fn matches(&self, name: &str, last: &str) -> bool {
        match &self.qualified {
            Some(qualified) if name.len() > last.len() => qualified.matches(name),
            _ => !self.needs_qualifier && self.last.matches(last),
        }
    }
}

/// A built-in rule's module.
enum Package {
    Any(WildMatch),
    Named { name: String, path: String },
}

impl Package {
    fn new(name: &str) -> Self {
        match name.starts_with('*') {
            true => Self::Any(WildMatch::new(name)),
            false => Self::Named { name: name.into(), path: name.replace('.', "/") },
        }
    }

    fn home_of(&self, function: FunctionRef, is_named: bool) -> Option<Home> {
        let FunctionRef { module, file, .. } = function;
        let (name, path) = match self {
            Self::Any(glob) => return glob.matches(module).then(Home::default),
            Self::Named { name, path } => (name, path),
        };
        let folder = || {
            file.rmatch_indices(path).find_map(|(at, _)| {
                let (above, rest) = (&file[..at], &file[at + path.len()..]);
                let is_whole =
                    (above.is_empty() || above.ends_with('/')) && (rest == ".py" || rest.starts_with('/'));
                is_whole.then(|| foldhash::quality::FixedState::default().hash_one(above) as u16)
            })
        };
        if !is_named {
            return folder().map(|folder| Home { folder, may_be_namesake: true });
        }
        let is_inside =
            module.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        is_inside.then(|| Home { folder: folder().unwrap_or(0), may_be_namesake: false })
    }
}

/// The error names the line.
fn parse<Module>(text: &str, module: fn(&str) -> Module) -> Result<Vec<Rule<Module>>, String> {
    let mut rules = Vec::new();
    for (line, number) in
        text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).zip(1..)
    {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(role) = words.next() else { continue };
        let (_, role) = ROLES.iter().find(|(name, _)| *name == role).ok_or_else(|| {
            format!("line {number}: {role} is no role: write calls, pool, handler, skip or ignore")
        })?;
        let modules = words.next().unwrap_or_default().split(',');
        let functions: Vec<_> = words.map(FunctionGlob::new).collect();
        if functions.is_empty() || modules.clone().any(str::is_empty) {
            return Err(format!(
                "line {number}: write a role, a module and its functions, as in `calls shop.bus dispatch`"
            ));
        }
        rules.push(Rule { role: *role, modules: modules.map(module).collect(), functions });
    }
    Ok(rules)
}

/// A user's rules, and after them the built-in ones.
#[derive(Default)]
pub struct Endpoints(Vec<Rule<ModuleGlob>>);

impl Endpoints {
    pub fn new(rules: &str) -> Result<Self, String> {
        if rules.len() > MOST_RULES_BYTES {
            return Err(format!("the rules take more than {} KiB", MOST_RULES_BYTES >> 10));
        }
        let rules = parse(rules, ModuleGlob::new)?;
        match rules.iter().map(|rule| rule.modules.len() + rule.functions.len()).sum::<usize>() {
            ..=MOST_GLOBS => Ok(Self(rules)),
            _ => Err(format!("the rules name more than {MOST_GLOBS} modules and functions")),
        }
    }

    pub(super) fn role_of(&self, function: FunctionRef) -> (Role, Home) {
        let is_code = !matches!(function.kind(), Kind::Native | Kind::Kernel | Kind::Builtin | Kind::Marker);
        if !is_code || function.plumbing || is_task(function) {
            return (Role::Skip, Home::default());
        }
        let name = unmarked(function.name);
        let last = name.rsplit('.').next().unwrap_or(name);
        let has_name = |globs: &[FunctionGlob]| globs.iter().any(|glob| glob.matches(name, last));
        let given = self.0.iter().find(|rule| {
            has_name(&rule.functions) && rule.modules.iter().any(|module| module.matches(function))
        });
        let is_named = is_installed(function.file) || function.module.contains('.');
        let built_in = || {
            BUILT_IN.iter().find_map(|rule| {
                let home = rule.modules.iter().find_map(|module| module.home_of(function, is_named))?;
                has_name(&rule.functions).then_some((rule.role, home))
            })
        };
        let otherwise = || if is_standard_library(function.file) { Role::Ignore } else { Role::Plain };
        (given.map(|rule| (rule.role, Home::default())).or_else(built_in))
            .unwrap_or_else(|| (otherwise(), Home::default()))
    }
}
