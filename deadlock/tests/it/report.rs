//! Reports in their three forms.

use entente_core::NodeId;
use entente_deadlock::{Deadlock, Wait};

fn cycle(owner: &'static str, resource: &'static str) -> Deadlock<&'static str, &'static str> {
    let mut first = Wait::new(owner, resource);
    (first.node, first.asked_at) = (Some(NodeId(2)), Some("job.rs:7:1".into()));
    Deadlock::new(vec![first, Wait::new("bob", "y")]).unwrap()
}

#[test]
fn shows_owners_resources_and_nodes() {
    let cycle = cycle("ann", "x");
    assert_eq!(
        format!("{cycle:#}"),
        r#""ann" must give way to end a deadlock:
  "ann" on node 2 waits for "x" (job.rs:7:1), blocked by "bob"
  "bob" waits for "y", blocked by "ann""#
    );
    assert_eq!(
        cycle.to_dot(),
        r#"digraph deadlock {
  o0 [shape=box, label="ann on node 2", color=red];
  r0 [label="x"];
  o0 -> r0 [label="waits for (job.rs:7:1)"];
  r0 -> o1 [label="blocked by"];
  o1 [shape=box, label="bob"];
  r1 [label="y"];
  o1 -> r1 [label="waits for"];
  r1 -> o0 [label="blocked by"];
}
"#
    );
    assert_eq!(
        cycle.to_mermaid(),
        r#"flowchart LR
  o0["ann on node 2"] -->|"waits for #40;job#46;rs#58;7#58;1#41;"| r0(["x"])
  r0 -->|"blocked by"| o1
  o1["bob"] -->|"waits for"| r1(["y"])
  r1 -->|"blocked by"| o0
  style o0 stroke:red
"#
    );
}

/// What is left once every quoted string is taken out.
fn skeleton(text: &str, backslash_escapes: bool) -> String {
    let (mut out, mut quoted, mut chars) = (String::new(), false, text.chars());
    while let Some(c) = chars.next() {
        match c {
            '"' => quoted = !quoted,
            '\\' if quoted && backslash_escapes => _ = chars.next(),
            _ if quoted => {
                assert!(!c.is_control() && (backslash_escapes || !"<>`%&|[]:".contains(c)), "{text}")
            }
            _ => out.push(c),
        }
    }
    out
}

#[test]
fn names_stay_text() {
    let plain = cycle("ann", "x");
    for name in
        ["", "\"]; evil -> x [\"", "tail\\", "a\r\nb\u{1b}[2J", "<img src=x>", "`*a*` %%{init}", "né 锁"]
    {
        let odd = cycle(name, name);
        assert_eq!(skeleton(&odd.to_string(), true), skeleton(&plain.to_string(), true));
        assert_eq!(skeleton(&odd.to_dot(), true), skeleton(&plain.to_dot(), true));
        assert_eq!(skeleton(&odd.to_mermaid(), false), skeleton(&plain.to_mermaid(), false));
    }
    assert!(cycle("ann", r"\N &lt;").to_dot().contains(r#"label="\\N &amp;lt;""#));
}
