//! mypyc's C names, such as `CPyDef_mod___K___method`, where `___` stands for a dot.

use foldhash::{HashMap, HashSet};

const BODY: &str = "CPyDef_";
const WRAPPER: &str = "CPyPy_";
const GENERATOR_BODY: &str = "__mypyc_generator_helper__";
const TOP_LEVEL: &str = "__top_level__";

#[derive(Debug, PartialEq)]
pub(super) struct Parsed {
    /// What the symbols of its module begin with. Empty in a library of one module.
    pub(super) prefix: String,
    pub(super) name: String,
    pub(super) is_wrapper: bool,
    pub(super) is_generator: bool,
    /// A method that resumes a generator, whose body it may have inlined.
    pub(super) resumes: bool,
}

/// What all of a library's symbols together say about each one.
#[derive(Default)]
pub(super) struct Symbols {
    /// Longest first.
    prefixes: Vec<String>,
    classes: HashSet<String>,
    bodies: HashSet<String>,
    /// From the name that nested functions know a function by (`method_K`, after its prefix) to its own.
    outer_functions: HashMap<String, String>,
}

/// The prefix, if `symbol` is a module's body.
pub(super) fn module_prefix(symbol: &str) -> Option<&str> {
    symbol.strip_prefix(BODY)?.strip_suffix(TOP_LEVEL)
}

/// A class and its method, or nothing and a function.
fn split(name: &str) -> (&str, &str) {
    let dot =
        name.match_indices("___").map(|(at, _)| at).find(|at| *at > 0 && !name[at + 3..].starts_with("3_"));
    dot.map_or(("", name), |at| (&name[..at], &name[at + 3..]))
}

impl Symbols {
    pub(super) fn new<'a>(all: impl Iterator<Item = &'a str> + Clone) -> Self {
        let mut prefixes: Vec<String> = all.clone().filter_map(module_prefix).map(String::from).collect();
        prefixes.sort_by_key(|prefix| std::cmp::Reverse(prefix.len()));
        let classes =
            all.clone().filter_map(|symbol| symbol.strip_prefix("CPyType_")).map(String::from).collect();
        let bodies = all.clone().filter_map(|symbol| symbol.strip_prefix(BODY)).map(String::from).collect();
        let mut symbols = Self { prefixes, classes, bodies, outer_functions: HashMap::default() };
        let outer_functions = all.filter_map(|symbol| {
            let (prefix, name) = symbols.split_prefix(symbol.strip_prefix(BODY)?);
            Some(match split(name) {
                ("", function) => (format!("{prefix}{function}"), function.into()),
                (class, method) => (format!("{prefix}{method}_{class}"), format!("{class}.{method}")),
            })
        });
        symbols.outer_functions = outer_functions.filter(|(key, _)| !symbols.classes.contains(key)).collect();
        symbols
    }

    fn split_prefix<'a>(&self, name: &'a str) -> (&'a str, &'a str) {
        name.split_at(self.prefixes.iter().find(|prefix| name.starts_with(*prefix)).map_or(0, String::len))
    }

    /// `None` for what is no function of the source.
    pub(super) fn parse(&self, symbol: &str) -> Option<Parsed> {
        let (prefix, rest) =
            self.split_prefix(symbol.strip_prefix(BODY).or_else(|| symbol.strip_prefix(WRAPPER))?);
        let is_class = |name: &str| self.classes.contains(&format!("{prefix}{name}"));
        // A class's name may itself end in underscores.
        let mut dots = (1..rest.len()).filter(|at| rest.as_bytes()[*at..].starts_with(b"___"));
        let (class, method) = dots
            .find(|at| is_class(&rest[..*at]))
            .map_or_else(|| split(rest), |at| (&rest[..at], &rest[at + 3..]));
        let has = |method: &str| self.bodies.contains(&format!("{prefix}{class}___{method}"));
        // A nested generator's class ends with the line of its `def`.
        let generator = class.split_once("_gen___3_").map(|(name, _)| name).or(class.strip_suffix("_gen"));
        let generator = generator.filter(|_| has(GENERATOR_BODY) || has("throw") && has("close"));
        let closure = class.strip_suffix("_obj").filter(|_| has("__call__") && has("__get__"));
        let resumes = generator.is_some() && matches!(method, "__next__" | "send");
        let name = match (class, method, generator, closure) {
            ("", TOP_LEVEL, ..) => "<module>".into(),
            // A constructor calls `__init__`, which is the frame that users know.
            _ if is_class(rest) || rest.strip_suffix("_clear").is_some_and(is_class) => return None,
            (.., Some(function), _) if resumes || method == GENERATOR_BODY => self.nested(prefix, function),
            (_, "__call__", _, Some(function)) => self.nested(prefix, function),
            (.., Some(_), _) | (.., Some(_)) => return None,
            _ if method.starts_with("__mypyc_setter__") => format!("{class}.{}", &method[16..]),
            _ if rest.contains("__mypyc_") || (method.ends_with("_glue") && method.contains("__")) => {
                return None;
            }
            ("", function, ..) => function.into(),
            _ => format!("{class}.{method}"),
        };
        let (is_wrapper, is_generator) = (symbol.starts_with(WRAPPER), generator.is_some());
        Some(Parsed {
            prefix: prefix.into(),
            name: name.replace("___3_", "___"),
            is_wrapper,
            is_generator,
            resumes,
        })
    }

    /// Generators and nested functions become classes: `inner_method_K` is `inner` in `K.method`.
    fn nested(&self, prefix: &str, class: &str) -> String {
        let outer = |key: &str| self.outer_functions.get(&format!("{prefix}{key}"));
        if let Some(function) = outer(class) {
            return function.clone();
        }
        // A nested generator's class omits the outer function, which its maker's class names.
        let makers =
            self.bodies.iter().filter_map(|body| body.strip_prefix(prefix)?.strip_suffix("_obj_____call__"));
        let mut makers = makers.filter(|maker| {
            maker
                .strip_prefix(class)
                .and_then(|rest| rest.strip_prefix('_'))
                .is_some_and(|key| outer(key).is_some())
        });
        let class = makers.next().filter(|_| makers.next().is_none()).unwrap_or(class);
        let cuts: Vec<usize> =
            class.match_indices('_').map(|(at, _)| at).filter(|at| *at > 0).take(32).collect();
        // Functions between the outermost and this one are listed after the outermost.
        for end in cuts.iter().copied().chain([class.len()]).rev() {
            if let Some((start, outermost)) =
                cuts.iter().find_map(|start| Some((*start, outer(class.get(start + 1..end)?)?)))
            {
                let own = if class.starts_with("__mypyc_lambda__") { "<lambda>" } else { &class[..start] };
                let between =
                    class.get(end + 1..).map_or(String::new(), |between| format!("{between}.<locals>."));
                return format!("{outermost}.<locals>.{between}{own}");
            }
        }
        class.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn symbols() -> Symbols {
        let all = [
            "CPyDef_a___b_____top_level__",
            "CPyDef_a_____top_level__",
            "CPyType_a___K",
            "CPyDef_a___K___m2",
            "CPyDef_a___outer",
        ];
        let closures = ["inner_one_outer_obj", "__mypyc_lambda__0_m2_K_deep_obj"];
        let closures = closures
            .iter()
            .flat_map(|class| ["__call__", "__get__"].map(|method| format!("CPyDef_a___{class}___{method}")));
        let generators = ["m2_K_gen", "inner_one_gen___3_55"]
            .map(|class| format!("CPyDef_a___{class}___{GENERATOR_BODY}"));
        let made: Vec<String> = closures.chain(generators).chain(["CPyType_a___Base_".into()]).collect();
        Symbols::new(all.into_iter().chain(made.iter().map(String::as_str)))
    }

    #[test]
    fn reads_each_kind_of_symbol() {
        for (rest, name) in [
            ("do_it", Some("do_it")),
            ("b___f", Some("f")),
            ("__top_level__", Some("<module>")),
            ("K_____init__", Some("K.__init__")),
            ("m2_K_gen_____mypyc_generator_helper__", Some("K.m2")),
            ("inner_one_outer_obj_____call__", Some("outer.<locals>.inner_one")),
            ("__mypyc_lambda__0_m2_K_deep_obj_____call__", Some("K.m2.<locals>.deep.<locals>.<lambda>")),
            ("inner_one_gen___3_55_____mypyc_generator_helper__", Some("outer.<locals>.inner_one")),
            ("apply_glue", Some("apply_glue")),
            ("id_gen___fresh", Some("id_gen.fresh")),
            ("Base____m", Some("Base_.m")),
            ("K", None),
            ("m2_K_gen_____iter__", None),
            ("K___visit__Base_glue", None),
            ("__mypyc__K_setup", None),
        ] {
            assert_eq!(
                symbols().parse(&format!("CPyDef_a___{rest}")).map(|parsed| parsed.name).as_deref(),
                name,
                "{rest}"
            );
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn a_wrapper_has_its_bodys_name(rest in "(a___|K|m2|outer|_|___|é|_gen|_obj|__call__|__mypyc_setter__){0,9}") {
            let [body, wrapper] = [BODY, WRAPPER].map(|kind| symbols().parse(&format!("{kind}{rest}")));
            prop_assert_eq!(body.map(|body| Parsed { is_wrapper: true, ..body }), wrapper);
        }
    }
}
