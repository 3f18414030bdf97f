//! The workspace's source, as modules and the paths that they mention. Comments and unit tests are left out.

use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::Item;
use xtask::shell::{cargo, output};

pub(crate) struct Crate {
    pub(crate) package: String,
    pub(crate) root: PathBuf,
    pub(crate) modules: Vec<Module>,
}

pub(crate) struct Module {
    /// From the crate's root, whose own is empty.
    pub(crate) path: Vec<String>,
    pub(crate) file: PathBuf,
    /// All but its `mod` items.
    pub(crate) items: Vec<Item>,
}

/// A path in an expression, a type or a macro, or one leaf of a `use`.
pub(crate) struct Mention {
    pub(crate) segments: Vec<String>,
    /// The last segment, or what follows `as`.
    pub(crate) name: String,
    pub(crate) line: usize,
}

/// Every library, program and test of the workspace.
pub(crate) fn workspace() -> Vec<Crate> {
    let metadata = output(cargo().args(["metadata", "--no-deps", "--format-version=1"])).unwrap();
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap();
    let mut crates = Vec::new();
    for package in metadata["packages"].as_array().unwrap() {
        for target in package["targets"].as_array().unwrap() {
            let root = Path::new(target["src_path"].as_str().unwrap());
            crates.push(Crate::parse(package["name"].as_str().unwrap(), root, &read(root)));
        }
    }
    crates
}

fn read(file: &Path) -> String {
    std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

fn parse(file: &Path, text: &str) -> Vec<Item> {
    syn::parse_file(text).unwrap_or_else(|error| panic!("{}: {error}", file.display())).items
}

fn is_for_tests(item: &Item) -> bool {
    // Its attributes come first: each is a `#` and a group.
    let tokens: Vec<String> = item.to_token_stream().into_iter().map(|token| token.to_string()).collect();
    tokens.chunks(2).take_while(|pair| pair[0] == "#").any(|pair| pair[1].replace(' ', "") == "[cfg(test)]")
}

impl Crate {
    pub(crate) fn parse(package: &str, root: &Path, text: &str) -> Self {
        let mut parsed = Self { package: package.into(), root: root.into(), modules: Vec::new() };
        parsed.add(Vec::new(), root, parse(root, text));
        parsed
    }

    fn add(&mut self, path: Vec<String>, file: &Path, all: Vec<Item>) {
        let mut items = Vec::new();
        for item in all.into_iter().filter(|item| !is_for_tests(item)) {
            let Item::Mod(child) = item else {
                items.push(item);
                continue;
            };
            let path = [&path[..], &[child.ident.to_string()]].concat();
            if let Some((_, inline)) = child.content {
                self.add(path, file, inline);
            } else {
                let stem = self.root.with_file_name(path.join("/"));
                let file = Some(stem.with_extension("rs")).filter(|file| file.exists());
                let file = file.unwrap_or_else(|| stem.join("mod.rs"));
                self.add(path, &file, parse(&file, &read(&file)));
            }
        }
        self.modules.push(Module { path, file: file.into(), items });
    }
}

impl Module {
    pub(crate) fn place(&self, line: usize) -> String {
        format!("{}:{line}", self.file.strip_prefix(xtask::workspace()).unwrap_or(&self.file).display())
    }

    pub(crate) fn mentions(&self) -> Vec<Mention> {
        self.items.iter().flat_map(mentions).collect()
    }

    /// Its identifiers and literals, each with its line.
    pub(crate) fn words(&self) -> Vec<(String, usize)> {
        self.items.iter().flat_map(|item| words(item.to_token_stream())).collect()
    }
}

fn words(tokens: TokenStream) -> Vec<(String, usize)> {
    let of_token = |token| match token {
        TokenTree::Group(group) if group.stream().to_string().starts_with("doc =") => Vec::new(),
        TokenTree::Group(group) => words(group.stream()),
        TokenTree::Punct(_) => Vec::new(),
        word => vec![(word.to_string(), word.span().start().line)],
    };
    tokens.into_iter().flat_map(of_token).collect()
}

pub(crate) fn mentions(item: &Item) -> Vec<Mention> {
    let mut found = Vec::new();
    scan(item.to_token_stream(), &[], &mut found);
    found
}

/// It reads tokens rather than syntax, to see inside macros. `prefix` comes before the braces of a `use`.
fn scan(tokens: TokenStream, prefix: &[String], found: &mut Vec<Mention>) {
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    let is = |index: usize, text: &str| {
        tokens
            .get(index)
            .is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
    };
    let (mut segments, mut index) = (prefix.to_vec(), 0);
    while let Some(token) = tokens.get(index) {
        index += 1;
        match token {
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                scan(group.stream(), &segments, found);
            }
            TokenTree::Group(group) => scan(group.stream(), &[], found),
            _ if matches!(token, TokenTree::Ident(_)) || is(index - 1, "*") => {
                segments.push(token.to_string());
                if is(index, ":") && is(index + 1, ":") {
                    index += 2;
                    continue;
                }
                if segments.len() > 1 {
                    let is_renamed = is(index, "as");
                    let name = if is_renamed { &tokens[index + 1] } else { token }.to_string();
                    found.push(Mention { segments, name, line: token.span().start().line });
                    index += if is_renamed && !prefix.is_empty() { 2 } else { 0 };
                }
            }
            _ => {}
        }
        segments = prefix.to_vec();
    }
}
