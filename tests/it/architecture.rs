//! Holds each module to the imports that `docs/internals.md` allows it.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// A module, the modules that it may import, and the names that it may not use.
const LAYERS: &[(&str, &str, &str)] = &[
    ("model", "", "tokio tonic fs net SystemTime Instant"),
    ("proto", "", ""),
    ("storage", "model", "tokio tonic prost"),
    ("state", "model storage", "tokio tonic prost fs net SystemTime Instant Disk OsDisk Log Tail"),
    ("broker", "model storage state", "tonic prost hyper axum"),
    ("grpc", "model proto state broker", ""),
    ("resp", "model proto state broker", ""),
    ("http", "model proto state broker", ""),
    ("server", "model broker grpc resp http", ""),
    ("cli", "model proto broker server", ""),
    ("sim", "model storage state broker", ""),
    ("fuzz", "model storage state broker resp", ""),
];

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path)),
    }
}

/// Words and single marks, without comments, strings or the tests at the end.
fn tokens(source: &str) -> Vec<&str> {
    let mut rest = source.split("#[cfg(test)]\nmod tests {").next().unwrap().trim_start();
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let through =
            |from: usize, end: &str| rest[from..].find(end).map(|at| from + at + end.len());
        let mut escaped = false;
        let mut closes = |it| {
            let was_escaped = escaped;
            escaped = !escaped && it == '\\';
            it == '"' && !was_escaped
        };
        let len = match first {
            '/' if rest.starts_with("//") => through(2, "\n"),
            'r' if rest.starts_with("r#\"") => through(3, "\"#"),
            'r' if rest.starts_with("r\"") => through(2, "\""),
            '\'' if rest.starts_with("'\"'") => Some(3),
            '"' => rest[1..].find(&mut closes).map(|at| at + 2),
            _ => rest.find(|it: char| !it.is_alphanumeric() && it != '_'),
        };
        let (token, after) = rest.split_at(len.unwrap_or(rest.len()).max(first.len_utf8()));
        tokens.extend((!token.starts_with("//") && token != ":").then_some(token));
        rest = after.trim_start();
    }
    tokens
}

/// The first word of each path from the crate's root, in a module `depth` below it.
fn imports<'a>(tokens: &[&'a str], depth: usize) -> Vec<&'a str> {
    let mut imports = Vec::new();
    for at in 0..tokens.len() {
        let root = if tokens[at] == "crate" { vec!["crate"] } else { vec!["super"; depth] };
        let Some([first, rest @ ..]) = tokens[at..].strip_prefix(&root[..]) else { continue };
        if *first != "{" {
            imports.push(*first);
            continue;
        }
        let mut open = 1;
        for (before, token) in [first].into_iter().chain(rest).zip(rest) {
            imports.extend((open == 1 && matches!(*before, "{" | ",")).then_some(*token));
            open += i32::from(*token == "{") - i32::from(*token == "}");
            if open == 0 {
                break;
            }
        }
    }
    imports
}

#[test]
fn each_module_imports_only_what_lies_below_it() {
    let (src, mut faults) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    for file in files(src.clone()) {
        let name = file.strip_prefix(&src).unwrap().with_extension("").display().to_string();
        let path: Vec<_> = name.split('/').filter(|part| *part != "mod").collect();
        if matches!(path[..], ["lib" | "main"]) {
            continue;
        }
        let layer = LAYERS.iter().find(|(module, ..)| *module == path[0]);
        let (own, allowed, banned) = layer.unwrap_or_else(|| panic!("{name} is in no layer"));
        let source = fs::read_to_string(&file).unwrap();
        let tokens = tokens(&source);
        for import in imports(&tokens, path.len()) {
            // `sim` exists only in tests.
            let is_layer = LAYERS.iter().any(|(module, ..)| *module == import && import != "sim");
            if is_layer && import != *own && !allowed.split(' ').any(|it| it == import) {
                faults.push(format!("{name} imports {import}"));
            }
        }
        let banned = banned.split_whitespace().chain((*own != "storage").then_some("sled"));
        faults
            .extend(banned.filter(|it| tokens.contains(it)).map(|it| format!("{name} uses {it}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn imports_are_found_however_they_are_written() {
    let source = r#"use crate::{a::{x, y}, b::X, c}; // crate::no
        use super::no; pub(crate) fn f() { crate::e::g("\" crate::no") }"#;
    let mut found = imports(&tokens(source), 2);
    found.extend(imports(&tokens("use super::super::f;"), 2));
    found.retain(|word| word.starts_with(char::is_alphabetic));
    assert_eq!(found, ["a", "b", "c", "e", "f"]);
}
