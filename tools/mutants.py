#!/usr/bin/env python3
"""Takes each rule in mutants.toml out of the code, and shows that a test then fails.

All the substitutions are made at once in a copy under target/mutants, each behind a switch that is
read from the environment, so one build serves every mutant. Needs Python 3.11.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRATCH = ROOT / "target" / "mutants"
# The directories whose tests judge the mutants, with their packages.
JUDGES = {"core": "entente-core", "sim": "entente-sim"}
SWITCH = """
#[doc(hidden)]
pub fn mutant(name: &str) -> bool {
    static CHOSEN: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var("MUTANT").unwrap_or_default()) == name
}
"""


@dataclass(frozen=True)
class Mutant:
    """A substitution that takes a rule out wherever `OFF` in `new` is true."""

    name: str
    file: str
    old: str
    new: str
    test: str


def mutate(mutants: list[Mutant]) -> dict[str, str]:
    """The new text of each file that changes. Exits if a mutant no longer fits the code."""
    library = "core/src/lib.rs"
    texts = {library: (ROOT / library).read_text() + SWITCH}
    tests = "".join(
        path.read_text()
        for judge in JUDGES
        for path in (ROOT / judge / "tests").rglob("*.rs")
    )
    problems = []
    for mutant in mutants:
        text = texts.get(mutant.file) or (ROOT / mutant.file).read_text()
        if (count := text.count(mutant.old)) != 1:
            problems.append(f"{mutant.name}: {mutant.file} has its text {count} times")
        if f"fn {mutant.test}(" not in tests:
            problems.append(f"{mutant.name}: there is no test {mutant.test}")
        crate = "crate" if mutant.file.startswith("core/") else "entente_core"
        new = mutant.new.replace("OFF", f'{crate}::mutant("{mutant.name}")')
        texts[mutant.file] = text.replace(mutant.old, new)
    if problems:
        sys.exit("\n".join(problems))
    return texts


def build(texts: dict[str, str]) -> list[str]:
    """Brings the copy up to date, and returns its test programs."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    for name in [*names, "Cargo.lock"]:
        source, copy = ROOT / name, SCRATCH / name
        if source.is_file():
            content = texts[name].encode() if name in texts else source.read_bytes()
            # A file that is left alone is not compiled again.
            if not copy.exists() or copy.read_bytes() != content:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)

    command = ["cargo", "test", "--no-run", "--test", "it", "--target-dir", "target"]
    command += ["--message-format", "json-render-diagnostics"]
    command += [f"--package={package}" for package in JUDGES.values()]
    output = subprocess.check_output(command, cwd=SCRATCH, text=True)
    artifacts = (json.loads(line) for line in output.splitlines())
    return [it["executable"] for it in artifacts if it.get("executable")]


def failures(programs: list[str], mutant: str, filters: list[str]) -> list[str]:
    """The tests that fail with one mutant switched on."""
    environment = os.environ | {"MUTANT": mutant, "RUST_BACKTRACE": "0"}
    failed = []
    for program in programs:
        command = [program, *filters]
        run = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        if "test result:" not in run.stdout:
            sys.exit(f"{program} crashed with `{mutant}`:\n{run.stderr}")
        failed += re.findall(r"^test (\S+) \.\.\. FAILED", run.stdout, re.MULTILINE)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the mutants to try (default: all)")
    parser.add_argument(
        "--check", action="store_true", help="only see that each still fits the code"
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="FILTER",
        help="run these tests too, such as `models`, and list those that fail",
    )
    options = parser.parse_args()

    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    mutants = [Mutant(name, **fields) for name, fields in table.items()]
    if unknown := set(options.names) - table.keys():
        parser.error(f"no mutant is called {', '.join(sorted(unknown))}")
    texts = mutate(mutants)
    if options.check:
        print(f"all {len(mutants)} mutants fit the code")
        return

    programs = build(texts)
    chosen = [it for it in mutants if not options.names or it.name in options.names]
    if failed := failures(programs, "", [it.test for it in chosen] + options.also):
        sys.exit(f"these fail with every rule in place: {', '.join(failed)}")
    survivors = []
    for mutant in chosen:
        failed = failures(programs, mutant.name, [mutant.test, *options.also])
        caught = any(test.endswith(f"::{mutant.test}") for test in failed)
        survivors += [] if caught else [mutant.name]
        print(f"{mutant.name}: {'caught' if caught else 'SURVIVED'}", flush=True)
        print("".join(f"    {test}\n" for test in failed), end="")
    if survivors:
        sys.exit(f"these survived their tests: {', '.join(survivors)}")
    print(f"all {len(chosen)} mutants were caught")


if __name__ == "__main__":
    main()
