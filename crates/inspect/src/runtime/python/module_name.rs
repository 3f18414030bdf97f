//! A module's name from its file's path. The real `__name__` is a variable, and none are read.

pub(super) fn of_file(file: &str) -> String {
    if let Some(frozen) = file.strip_prefix("<frozen ").and_then(|rest| rest.strip_suffix('>')) {
        return frozen.into();
    }
    if file.starts_with('<') {
        return file.into();
    }
    let mut parts: Vec<&str> = file.split('/').collect();
    if let Some(name) = parts.last_mut() {
        *name = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    }
    // Outside the folders that packages are installed in, where a package begins is unknown.
    let is_package_file = parts.len() > 1 && matches!(parts.last(), Some(&("__init__" | "__main__")));
    let installed =
        parts.windows(2).rposition(|pair| is_import_root(pair[0], pair[1])).map(|index| index + 2);
    let first = installed
        .filter(|first| *first < parts.len())
        .unwrap_or(parts.len() - 1 - usize::from(is_package_file));
    let name = parts[first..].join(".");
    name.strip_suffix(".__init__").unwrap_or(&name).into()
}

fn is_import_root(parent: &str, folder: &str) -> bool {
    matches!(folder, "site-packages" | "dist-packages")
        || (parent.starts_with("lib") && folder.starts_with("python3."))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_scripts_packages_and_the_standard_library() {
        for (file, module) in [
            ("/srv/app.py", "app"),
            ("app.py", "app"),
            ("/srv/shop/__init__.py", "shop"),
            ("/usr/lib/python3.11/json/decoder.py", "json.decoder"),
            ("/v/lib/python3.13/site-packages/pygments/__init__.py", "pygments"),
            ("/usr/lib/python3/dist-packages/pygments/lexers/python.py", "pygments.lexers.python"),
            ("<frozen importlib._bootstrap>", "importlib._bootstrap"),
            ("<string>", "<string>"),
            ("", ""),
        ] {
            assert_eq!(of_file(file), module);
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn no_path_leaves_a_slash(file in "(/|\\.py|lib|python3.9|site-packages|__init__|é){0,8}") {
            prop_assert!(!of_file(&file).contains('/'));
        }
    }
}
