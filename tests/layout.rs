//! The crate's layers: each module imports only those below it, and by their own paths.

use std::fs;
use std::path::{Path, PathBuf};

/// For each folder, its parts from the lowest up. The files beside them may import any.
const ORDERS: [(&str, &[&str]); 4] = [
    (
        "",
        &[
            "error",
            "sys",
            "sync",
            "unwind",
            "table",
            "current",
            "spin",
            "promise",
            "event_loop",
            "group",
            "wire",
            "pipeline",
            "codec",
            "channel",
            "bootstrap",
            "task",
            "testing",
        ],
    ),
    ("event_loop", &["tasks", "backlog", "timers", "wait", "watch", "offload", "life"]),
    ("channel", &["datagram", "stream"]),
    ("channel/stream", &["state", "io", "remote", "life"]),
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

/// The path from the crate's root of what a `use` line in `module` imports from.
fn imported<'a>(module: &[&'a str], line: &'a str) -> Option<Vec<&'a str>> {
    let mut names = line.strip_prefix("use ")?.trim_end_matches(';').split("::").peekable();
    let mut path = module.to_vec();
    if names.next_if_eq(&"crate").is_some() {
        path.clear();
    } else if names.peek() != Some(&"super") {
        return None;
    }
    while names.next_if_eq(&"super").is_some() {
        path.pop();
    }
    path.extend(names);
    Some(path)
}

#[test]
fn no_part_imports_one_above_it_or_goes_through_the_crates_root() {
    let (root, mut checked) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), 0);
    for file in sources(&root) {
        let name = file.strip_prefix(&root).unwrap().with_extension("");
        let module: Vec<&str> =
            name.to_str().unwrap().split('/').filter(|&it| it != "mod").collect();
        let text = fs::read_to_string(&file).unwrap();
        for (line, path) in text.lines().filter_map(|it| Some((it, imported(&module, it)?))) {
            let is_a_module = path[0].trim_start_matches('{').starts_with(char::is_lowercase);
            assert!(is_a_module, "{name:?} goes through the crate's root: {line}");
            for (folder, parts) in ORDERS {
                let folder: Vec<&str> = folder.split_terminator('/').collect();
                let rank = |path: &[&str]| {
                    let part = path.strip_prefix(&folder[..])?.first()?;
                    parts.iter().position(|each| each == part)
                };
                if let (Some(own), Some(other)) = (rank(&module), rank(&path)) {
                    assert!(other <= own, "{name:?} imports a part above it: {line}");
                    checked += 1;
                }
            }
        }
    }
    assert!(checked > 100, "only {checked} imports were found");
}
