//! The globs of `--focus-module` and `--ignore-module`.

use profiler_proto::v1::Kind;
use wildmatch::WildMatch;

use crate::origin::is_installed;
use crate::symbols::FunctionRef;

pub(crate) struct ModuleGlob {
    /// The module itself, and those inside it.
    modules: [WildMatch; 2],
    /// A whole path, and the end of one.
    paths: [WildMatch; 2],
    /// The same as `modules`, in a path with dots for slashes. Outside the folders of installed packages, a Python module
    /// is known only by its file's name.
    dotted: Option<[WildMatch; 2]>,
}

impl ModuleGlob {
    pub(crate) fn new(glob: &str) -> Self {
        let compile = |globs: [String; 2]| globs.map(|glob| WildMatch::new(&glob));
        // Or it would match folders that are no package.
        let names_a_package =
            glob.split('.').next().is_some_and(|first| !first.is_empty() && !first.contains(['*', '?', '/']));
        Self {
            modules: compile([glob.into(), format!("{glob}.*")]),
            paths: compile([glob.into(), format!("*/{glob}")]),
            dotted: names_a_package.then(|| compile([format!("*.{glob}"), format!("*.{glob}.*")])),
        }
    }

    pub(crate) fn matches(&self, function: FunctionRef) -> bool {
        let FunctionRef { module, file, .. } = function;
        let any = |globs: &[WildMatch; 2], text: &str| {
            !text.is_empty() && globs.iter().any(|glob| glob.matches(text))
        };
        let is_in_package = |globs| {
            let stem =
                file.strip_suffix(".py").filter(|_| function.kind() != Kind::Native && !is_installed(file));
            stem.is_some_and(|stem| any(globs, &format!(".{}", stem.replace('/', "."))))
        };
        any(&self.modules, module)
            || any(&self.paths, file)
            || self.dotted.as_ref().is_some_and(is_in_package)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_names_a_module_a_package_or_a_path() {
        let functions = [
            ("cart", "/srv/shop/cart.py"),
            ("json.decoder", "/usr/lib/python3.11/json/decoder.py"),
            ("flask.json", "/srv/shop/.venv/lib/python3.11/site-packages/flask/json/__init__.py"),
            ("libc.so.6", ""),
        ];
        for (glob, expected) in [
            ("cart", "cart"),
            ("shop", "cart"),
            ("shop.*", "cart"),
            ("shop.cart", "cart"),
            ("shop/cart.py", "cart"),
            ("json", "json.decoder"),
            ("*json*", "json.decoder flask.json"),
            ("*/site-packages/*", "flask.json"),
            ("/srv/*", "cart flask.json"),
            ("libc", "libc.so.6"),
            ("sh*.cart", ""),
            ("car", ""),
            ("", ""),
        ] {
            let matcher = ModuleGlob::new(glob);
            let matching = functions.iter().filter(|(module, file)| {
                matcher.matches(FunctionRef {
                    module,
                    file,
                    kind: Kind::Python.into(),
                    ..FunctionRef::default()
                })
            });
            assert_eq!(matching.map(|(module, _)| *module).collect::<Vec<_>>().join(" "), expected, "{glob}");
        }
    }
}
