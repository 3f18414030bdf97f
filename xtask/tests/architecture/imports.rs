//! Which top-level modules of a crate import which.

use std::collections::{BTreeMap, VecDeque};

use syn::Item;

use crate::source::{Crate, Module, mentions};

/// For each module, those that it imports and the first place where it does.
type Imports = BTreeMap<String, BTreeMap<String, String>>;

fn declared_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

/// The top-level module that each name in the crate's root stands for.
fn homes(of: &Crate) -> BTreeMap<String, String> {
    let within = |top: String| of.modules.iter().filter(move |module| module.path.first() == Some(&top));
    let tops = of.modules.iter().filter_map(|module| module.path.first());
    let mut homes: BTreeMap<String, String> = tops.map(|top| (top.clone(), top.clone())).collect();
    let root = of.modules.iter().find(|module| module.path.is_empty()).unwrap();
    for used in root.items.iter().filter(|item| matches!(item, Item::Use(_))).flat_map(mentions) {
        let top =
            used.segments.iter().find(|segment| !["self", "crate"].contains(&segment.as_str())).unwrap();
        let declared = within(top.clone()).flat_map(|module| &module.items).filter_map(declared_name);
        let names = if used.name == "*" { declared.collect() } else { vec![used.name.clone()] };
        for name in names.into_iter().filter(|_| within(top.clone()).next().is_some()) {
            homes.entry(name).or_insert_with(|| top.clone());
        }
    }
    homes
}

/// The name in the crate's root that a path goes through, if it climbs so far.
fn name_in_root<'a>(module: &Module, segments: &'a [String]) -> Option<&'a String> {
    let climbed = segments.iter().take_while(|segment| *segment == "super").count();
    if segments[0] == "crate" {
        segments.get(1)
    } else {
        segments.get(climbed).filter(|_| climbed == module.path.len())
    }
}

fn imports(of: &Crate) -> Imports {
    let (homes, mut imports) = (homes(of), Imports::new());
    for module in &of.modules {
        let Some(top) = module.path.first() else { continue };
        for mention in module.mentions() {
            let Some(name) = name_in_root(module, &mention.segments) else { continue };
            for (_, home) in
                homes.iter().filter(|(other, home)| (name == "*" || name == *other) && *home != top)
            {
                imports
                    .entry(top.clone())
                    .or_default()
                    .entry(home.clone())
                    .or_insert(module.place(mention.line));
            }
        }
    }
    imports
}

/// It begins and ends with `start`.
fn shortest_circle<'a>(imports: &'a Imports, start: &'a String) -> Option<Vec<&'a String>> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), Vec::new());
    while let Some(way) = ways.pop_front() {
        for next in imports.get(way[way.len() - 1]).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&way[..], &[next]].concat();
            if next == start {
                return Some(longer);
            } else if !seen.contains(&next) {
                seen.push(next);
                ways.push_back(longer);
            }
        }
    }
    None
}

/// One line for each circle, so that every module that lies on any is named.
pub(crate) fn circles(of: &Crate) -> Vec<String> {
    let (imports, mut named, mut circles) = (imports(of), Vec::new(), Vec::new());
    for start in imports.keys() {
        let Some(circle) = shortest_circle(&imports, start).filter(|_| !named.contains(&start)) else {
            continue;
        };
        let steps = circle.windows(2).map(|pair| format!(" -> {} ({})", pair[1], imports[pair[0]][pair[1]]));
        circles.push(format!("{start}{}", steps.collect::<String>()));
        named.extend(circle);
    }
    circles
}
