//! `src/` is a one-way stack: each floor uses only those under it, and by their real paths.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The modules of `lib.rs`, from the bottom up. The last three only re-export other crates.
const FLOORS: [&str; 13] = [
    "device",
    "io",
    "tokenizer",
    "formats",
    "model",
    "data",
    "infer",
    "train",
    "quantize",
    "app",
    "custom",
    "lazy",
    "nn",
];

type ModulePath = Vec<String>;

/// What one file names and defines. Comments and strings are not code, so they count for nothing.
#[derive(Default)]
struct Source {
    module: ModulePath,
    /// Each path that starts with `crate` or `super`, from the crate's root.
    paths: Vec<ModulePath>,
    /// What each of its `use` items names, read as a path into its own children.
    uses: Vec<ModulePath>,
    types: BTreeSet<String>,
    functions: BTreeSet<String>,
    /// The type and the name of each method in an `impl` block that has no trait.
    methods: Vec<(String, String)>,
    /// Each name that follows `.` or `::`, and is called.
    calls: BTreeSet<String>,
}

fn word(token: Option<&TokenTree>) -> String {
    match token {
        Some(TokenTree::Ident(name)) => name.to_string(),
        Some(TokenTree::Punct(mark)) => mark.to_string(),
        _ => String::new(),
    }
}

fn group(token: Option<&TokenTree>, delimiter: Delimiter) -> Option<Vec<TokenTree>> {
    match token {
        Some(TokenTree::Group(group)) if group.delimiter() == delimiter => {
            Some(group.stream().into_iter().collect())
        }
        _ => None,
    }
}

/// Follows the path or the `use` tree that `tokens` start with, from `base`.
fn follow(mut base: ModulePath, tokens: &[TokenTree], paths: &mut Vec<ModulePath>) {
    if let Some(branches) = group(tokens.first(), Delimiter::Brace) {
        for branch in branches.split(|token| word(Some(token)) == ",").filter(|branch| !branch.is_empty()) {
            follow(base.clone(), branch, paths);
        }
        return;
    }
    match word(tokens.first()).as_str() {
        "crate" => base.clear(),
        "super" => drop(base.pop()),
        "self" => {}
        name => base.push(name.into()),
    }
    if word(tokens.get(1)) == ":" && word(tokens.get(2)) == ":" {
        follow(base, &tokens[3..], paths);
    } else {
        paths.push(base);
    }
}

impl Source {
    fn parse(file: &str, text: &str) -> Self {
        let parts = file.trim_end_matches(".rs").split(['/', '\\']).filter(|&part| part != "mod");
        let mut source = Self { module: parts.map(String::from).collect(), ..Self::default() };
        let tokens: Vec<_> = text.parse::<TokenStream>().unwrap().into_iter().collect();
        source.scan(&tokens, &source.module.clone());
        source
    }

    fn scan(&mut self, tokens: &[TokenTree], module: &ModulePath) {
        for (index, token) in tokens.iter().enumerate() {
            let before = |count: usize| word(index.checked_sub(count).and_then(|index| tokens.get(index)));
            let name = word(Some(token));
            let next = word(tokens.get(index + 1));
            if let TokenTree::Group(inner) = token {
                let mut module = module.clone();
                module.extend((before(2) == "mod").then(|| before(1)));
                // `pub(in crate::data)` imports nothing.
                if before(1) != "pub" {
                    self.scan(&Vec::from_iter(inner.stream()), &module);
                }
                continue;
            }
            let continues_a_path = before(1) == ":" && before(2) == ":";
            match name.as_str() {
                "crate" | "super" if next == ":" && !continues_a_path => {
                    follow(module.clone(), &tokens[index..], &mut self.paths);
                }
                "use" if !["crate", "super", ""].contains(&next.as_str()) => {
                    follow(module.clone(), &tokens[index + 1..], &mut self.uses)
                }
                "struct" | "enum" => drop(self.types.insert(next)),
                "fn" => drop(self.functions.insert(next)),
                "impl" => self.note_methods(&tokens[index + 1..]),
                _ if (before(1) == "." || continues_a_path)
                    && group(tokens.get(index + 1), Delimiter::Parenthesis).is_some() =>
                {
                    self.calls.insert(name);
                }
                _ => {}
            }
        }
    }

    /// `tokens` follow an `impl`.
    fn note_methods(&mut self, tokens: &[TokenTree]) {
        let Some(body) = group(tokens.get(1), Delimiter::Brace) else { return };
        for pair in body.windows(2).filter(|pair| word(pair.first()) == "fn") {
            self.methods.push((word(tokens.first()), word(pair.last())));
        }
    }

    fn floor(&self) -> Option<usize> {
        floor_of(&self.module)
    }
}

fn floor_of(path: &[String]) -> Option<usize> {
    FLOORS.iter().position(|floor| path.first().is_some_and(|first| first == floor))
}

/// Each way in which `sources` break the stack.
fn faults(sources: &[Source]) -> Vec<String> {
    let mut faults = Vec::new();
    for source in sources {
        let name = source.module.join("::");
        let Some(own) = source.floor() else {
            faults.push(format!("{name} is on no floor"));
            continue;
        };
        for path in &source.paths {
            match floor_of(path) {
                None => faults.push(format!("{name} takes `{}` through lib.rs", path.join("::"))),
                Some(floor) if floor > own => {
                    faults.push(format!("{name} imports `{}` from above", path.join("::")))
                }
                Some(_) => {}
            }
        }
        faults.extend(calls_from_below(source, sources));
    }
    faults.extend(sibling_cycles(sources));
    faults
}

/// A method needs no import, so one that `source` adds to a type of a lower floor could hide a cycle.
fn calls_from_below(source: &Source, sources: &[Source]) -> Vec<String> {
    let below: Vec<_> = sources.iter().filter(|other| other.floor() < source.floor()).collect();
    let mut faults = Vec::new();
    let is_own_type = |name: &String| {
        sources.iter().any(|other| other.floor() == source.floor() && other.types.contains(name))
    };
    for (owner, method) in source.methods.iter().filter(|(owner, _)| !is_own_type(owner)) {
        let Some(home) = below.iter().find(|other| other.types.contains(owner)) else { continue };
        let may_mean_another = below.iter().any(|other| other.functions.contains(method));
        let callers =
            below.iter().filter(|other| other.floor() >= home.floor() && other.calls.contains(method));
        for caller in callers.filter(|_| !may_mean_another) {
            faults.push(format!("{} calls `{owner}::{method}` from above", caller.module.join("::")));
        }
    }
    faults
}

/// The path into a child module that `path` stands for, if it names what a parent re-exports.
fn through_reexport<'a>(path: &'a ModulePath, sources: &'a [Source]) -> &'a ModulePath {
    for parent in sources.iter().filter(|parent| path.starts_with(&parent.module)) {
        let depth = parent.module.len();
        let is_from_child =
            |used: &&ModulePath| sources.iter().any(|child| used.get(..=depth) == Some(&child.module[..]));
        if let Some(used) =
            parent.uses.iter().filter(|used| used.last() == path.get(depth)).find(is_from_child)
        {
            return used;
        }
    }
    path
}

/// Within a floor, neighbouring modules must not import each other in a circle either.
fn sibling_cycles(sources: &[Source]) -> Vec<String> {
    let mut imports: BTreeMap<&[String], BTreeSet<&[String]>> = BTreeMap::new();
    for source in sources {
        for path in &source.paths {
            let path = through_reexport(path, sources);
            let shared = source.module.iter().zip(path).take_while(|(ours, theirs)| ours == theirs).count();
            if shared > 0 && shared < source.module.len() && shared < path.len() {
                imports.entry(&source.module[..=shared]).or_default().insert(&path[..=shared]);
            }
        }
    }
    let reaches = |from: &[String], goal: &[String]| {
        let mut reached = BTreeSet::new();
        let mut next = vec![from];
        while let Some(module) = next.pop() {
            if reached.insert(module) {
                next.extend(imports.get(module).into_iter().flatten());
            }
        }
        reached.contains(goal)
    };
    let mut faults = Vec::new();
    for (importer, imported) in &imports {
        for imported in imported.iter().filter(|imported| reaches(imported, importer)) {
            faults.push(format!("{} imports {}, in a cycle", importer.join("::"), imported.join("::")));
        }
    }
    faults
}

#[test]
fn each_floor_uses_only_those_under_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Vec::new();
    for entry in walkdir::WalkDir::new(&src).into_iter().map(Result::unwrap) {
        let file = entry.path().strip_prefix(&src).unwrap().to_str().unwrap();
        if file.ends_with(".rs") && !["lib.rs", "main.rs"].contains(&file) {
            sources.push(Source::parse(file, &std::fs::read_to_string(entry.path()).unwrap()));
        }
    }
    let floors: BTreeSet<_> = sources.iter().filter_map(Source::floor).collect();
    assert_eq!(floors.len(), FLOORS.len(), "a floor has no file");
    let faults = faults(&sources);
    assert!(
        faults.is_empty(),
        "docs/architecture.md has the stack, which these break:\n{}",
        faults.join("\n")
    );
}

#[test]
fn every_way_of_reaching_up_is_found() {
    let others = [
        ("model/mod.rs", "pub struct Net;"),
        ("app/extras.rs", "impl Net { pub fn describe(&self) {} }"),
        ("data/mod.rs", "pub use b::B;"),
        ("data/b.rs", "use super::c::C;"),
        ("data/c.rs", "use crate::data::a::A;"),
    ];
    let cases = [
        ("data/a.rs", "use crate::io::{files, show::grouped};", None),
        ("data/a.rs", "/// [`crate::Config`]\npub(in crate::data) const A: &str = \"crate::app\";", None),
        ("data/a.rs", "mod tests { use super::super::*; }", None),
        ("data/a.rs", "use crate::train::Trainer;", Some("imports `train::Trainer` from above")),
        ("data/a.rs", "use crate::{io::files, app::{self}};", Some("imports `app` from above")),
        ("data/a.rs", "fn f() { vec![crate::infer::new()]; }", Some("imports `infer::new` from above")),
        ("data/a.rs", "use super::super::train::Step;", Some("imports `train::Step` from above")),
        ("data/a.rs", "use crate::Tokenizer;", Some("takes `Tokenizer` through lib.rs")),
        ("data/mod.rs", "use super::*;", Some("takes `*` through lib.rs")),
        ("data/a.rs", "fn f(net: Net) { net.describe(); }", Some("calls `Net::describe` from above")),
        ("data/a.rs", "use super::b::B;", Some("data::a imports data::b, in a cycle")),
        ("data/a.rs", "use super::B;", Some("data::a imports data::b, in a cycle")),
        ("extra.rs", "", Some("is on no floor")),
    ];
    for (file, text, expected) in cases {
        let files = others.into_iter().chain([(file, text)]);
        let found = faults(&Vec::from_iter(files.map(|(file, text)| Source::parse(file, text))));
        match expected {
            Some(expected) => {
                assert!(found.iter().any(|fault| fault.contains(expected)), "{text}: {found:?}")
            }
            None => assert!(found.is_empty(), "{text}: {found:?}"),
        }
    }
}
