//! The manual keeps up with the command.

use std::collections::BTreeSet;

use crate::support::{Ran, entente};

fn words(text: &str, start: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || "-_".contains(c)));
    words
        .filter(|word| word.len() > start.len() && word.starts_with(start) && !word.starts_with("---"))
        .map(String::from)
        .collect()
}

fn help(command: &str) -> String {
    Ran::of(entente(&Vec::from_iter(command.split_whitespace())).arg("--help")).ok()
}

#[test]
fn the_manifest_uses_only_flags_and_variables_that_exist() {
    let (manifest, help) = (include_str!("../../../docs/kubernetes.yaml"), help("serve") + &help("lock"));
    let manifest =
        String::from_iter(manifest.lines().map(|line| line.split('#').next().unwrap().to_owned() + "\n"));
    for start in ["--", "ENTENTE_"] {
        assert!(!words(&manifest, start).is_empty());
        assert_eq!(&words(&manifest, start) - &words(&help, start), BTreeSet::new());
    }
}

#[test]
fn the_manual_names_every_command_flag_and_variable() {
    let (manual, all) = (include_str!("../../../docs/command.md"), help(""));
    let listed = all.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    for command in listed.lines().filter_map(|line| line.split_whitespace().next()).filter(|it| *it != "help")
    {
        assert!(
            manual.contains(&format!("`{command}")) || manual.contains(&format!("entente {command}")),
            "{command}"
        );
        for start in ["--", "ENTENTE_"] {
            assert_eq!(&words(&help(command), start) - &words(manual, start), BTreeSet::new(), "{command}");
        }
    }
}
