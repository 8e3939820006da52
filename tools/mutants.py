#!/usr/bin/env python3
"""Puts each bug in tools/mutants/*.toml into the code, and shows that a test then fails.

A mutant is a table, whose name is unique among all the files:

    [no-drain]
    file = 'election/src/views/member.rs'
    old = 'if cx.now() < drained {'          # must occur once in the file
    new = 'if !OFF && cx.now() < drained {'  # OFF is true only while this mutant is tried
    test = 'a_view_waits_out_the_lease'      # must pass while OFF is false, and fail when true

It may also have:

    edits = [{ old = '', new = '' }]  # more substitutions, each with its own `file` if need be
    env = { NAME = 'value' }          # variables for the test
    target = 'entente-sim/it'         # the test's package and target ('lib' for unit tests),
                                      # if the place of `fn <test>(` does not tell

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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SCRATCH = ROOT / "target" / "mutants"
# What OFF becomes. It needs nothing but std, so it compiles in any crate.
SWITCH = (
    "::std::convert::identity({ static SWITCH: ::std::sync::LazyLock<bool> = "
    '::std::sync::LazyLock::new(|| ::std::env::var("MUTANT")'
    '.is_ok_and(|it| it == "NAME")); *SWITCH })'
)


class Misfit(Exception):
    """A mutant does not fit the code."""


@dataclass(frozen=True)
class Edit:
    """A substitution in one file."""

    file: str
    old: str
    new: str


@dataclass(frozen=True)
class Mutant:
    """A bug, and the test that must notice it. `group` is the stem of its TOML file."""

    name: str
    group: str
    edits: list[Edit]
    test: str
    target: str | None = None
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """A Cargo target that can hold tests. Paths are relative to the workspace."""

    package: str
    directory: Path
    kind: str
    name: str
    root: Path

    def __str__(self) -> str:
        return f"{self.package}/{'lib' if self.kind == 'lib' else self.name}"

    def flag(self) -> str:
        """The option that selects it in `cargo test`."""
        return "--lib" if self.kind == "lib" else f"--{self.kind}={self.name}"

    def holds(self, file: Path) -> bool:
        """Whether Cargo's usual layout makes `file` a part of it."""
        has_folder = self.root.name in ("lib.rs", "main.rs")
        return file.is_relative_to(self.root.parent if has_folder else self.root)


def parse(name: str, group: str, fields: dict[str, Any]) -> Mutant:
    """Makes a mutant of its table. Raises TypeError if a key is missing or unknown."""
    file = {"file": fields.pop("file")} if "file" in fields else {}
    first = {key: fields.pop(key) for key in ("old", "new") if key in fields}
    tables = ([first] if first else []) + fields.pop("edits", [])
    edits = [Edit(**(file | table)) for table in tables]
    if not any(re.search(r"\bOFF\b", edit.new) for edit in edits):
        raise TypeError("no `new` uses OFF")
    return Mutant(name, group, edits, **fields)


def load() -> list[Mutant]:
    """Every mutant. Exits if one is malformed."""
    mutants: dict[str, Mutant] = {}
    for path in sorted((ROOT / "tools" / "mutants").glob("*.toml")):
        try:
            tables = tomllib.loads(path.read_text())
        except tomllib.TOMLDecodeError as error:
            sys.exit(f"{path.name}: {error}")
        for name, fields in tables.items():
            if name in mutants:
                sys.exit(f"{path.name}: {name} is in {mutants[name].group}.toml too")
            try:
                mutants[name] = parse(name, path.stem, fields)
            except TypeError as error:
                sys.exit(f"{path.name}: {name}: {error}")
    return list(mutants.values())


@cache
def files() -> set[str]:
    """The files of the workspace, whether or not they are committed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return {name for name in [*names, "Cargo.lock"] if (ROOT / name).is_file()}


@cache
def source(file: str) -> str:
    """The text of a file, without any mutant."""
    if file not in files():
        raise Misfit(f"there is no file {file}")
    return (ROOT / file).read_text()


@cache
def targets() -> list[Target]:
    """The targets of every package in the workspace."""
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    metadata = json.loads(subprocess.check_output(command, cwd=ROOT))
    return [
        Target(
            package["name"],
            Path(package["manifest_path"]).parent.relative_to(ROOT),
            target["kind"][0],
            target["name"],
            Path(target["src_path"]).relative_to(ROOT),
        )
        for package in metadata["packages"]
        for target in package["targets"]
    ]


def judge(mutant: Mutant) -> Target:
    """The target that holds the mutant's test."""
    definition = f"fn {mutant.test.split('::')[-1]}("
    places = [
        Path(it) for it in files() if it.endswith(".rs") and definition in source(it)
    ]
    if not places:
        raise Misfit(f"there is no test {mutant.test}")
    if mutant.target:
        found = [it for it in targets() if str(it) == mutant.target]
    else:
        found = [it for it in targets() if any(map(it.holds, places))]
    if len(found) != 1:
        choices = ", ".join(map(str, found or targets()))
        raise Misfit(f"set `target` to the one that holds {mutant.test}: {choices}")
    return found[0]


def substitute(mutant: Mutant, texts: dict[str, str]) -> None:
    """Makes the mutant's substitutions in `texts`, which holds each file changed so far."""
    for edit in mutant.edits:
        if (count := source(edit.file).count(edit.old)) != 1:
            raise Misfit(f"{edit.file} has {edit.old!r} {count} times")
        text = texts.get(edit.file, source(edit.file))
        if text.count(edit.old) != 1:
            raise Misfit(f"an earlier mutant removes or repeats {edit.old!r}")
        new = re.sub(r"\bOFF\b", SWITCH.replace("NAME", mutant.name), edit.new)
        texts[edit.file] = text.replace(edit.old, new)


def mutate(mutants: list[Mutant]) -> dict[str, str]:
    """The new text of each file that changes. Exits if a mutant no longer fits the code."""
    texts: dict[str, str] = {}
    problems = []
    for mutant in mutants:
        try:
            substitute(mutant, texts)
            judge(mutant)
        except Misfit as problem:
            problems.append(f"{mutant.group}.toml: {mutant.name}: {problem}")
    if problems:
        sys.exit("\n".join(problems))
    return texts


def copy_workspace(texts: dict[str, str]) -> None:
    """Brings the copy up to date. A file that is left alone is not compiled again."""
    for folder, folders, names in os.walk(SCRATCH):
        folders[:] = [it for it in folders if it != "target"]
        for copy in (Path(folder, name) for name in names):
            if copy.relative_to(SCRATCH).as_posix() not in files():
                copy.unlink()
    for name in files():
        content = texts[name].encode() if name in texts else (ROOT / name).read_bytes()
        copy = SCRATCH / name
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


def build(wanted: set[Target]) -> dict[Target, str]:
    """Builds the copy, and returns the test program of each target."""
    command = ["cargo", "test", "--no-run", "--all-features", "--target-dir=target"]
    command += ["--message-format=json-render-diagnostics"]
    command += sorted({f"--package={it.package}" for it in wanted})
    command += sorted({it.flag() for it in wanted})
    run = subprocess.run(command, cwd=SCRATCH, stdout=subprocess.PIPE, check=False)
    if run.returncode != 0:
        sys.exit(f"the mutated copy in {SCRATCH} does not build")
    programs = {
        Path(artifact["target"]["src_path"]): artifact["executable"]
        for artifact in map(json.loads, run.stdout.splitlines())
        if artifact.get("executable") and artifact["profile"]["test"]
    }
    return {it: programs[SCRATCH / it.root] for it in wanted}


def run_tests(
    program: str, target: Target, env: dict[str, str], filters: list[str]
) -> dict[str, bool]:
    """Whether each of the tests that match a filter passes."""
    run = subprocess.run(
        [program, *filters],
        cwd=SCRATCH / target.directory,
        env=os.environ | env | {"RUST_BACKTRACE": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    if "test result:" not in run.stdout:
        sys.exit(f"{target} crashed with {env}:\n{run.stderr}")
    lines = re.findall(r"^test (\S+).* \.\.\. (ok|FAILED)", run.stdout, re.MULTILINE)
    return {test: result == "ok" for test, result in lines}


@cache
def run_test(
    program: str, target: Target, env: frozenset[tuple[str, str]], name: str
) -> list[bool]:
    """Whether each test of this name passes. Mutants share the run that has no bug."""
    results = run_tests(program, target, dict(env), ["--include-ignored", name])
    return [ok for test, ok in results.items() if f"::{test}".endswith(f"::{name}")]


def is_caught(mutant: Mutant, programs: dict[Target, str], also: list[str]) -> bool:
    """Runs the mutant's test without the bug and with it, and prints the outcome."""
    target = judge(mutant)

    def passes(switch: str) -> list[bool]:
        env = frozenset((mutant.env | {"MUTANT": switch}).items())
        return run_test(programs[target], target, env, mutant.test)

    if not (before := passes("")) or not all(before):
        problem = "fails without the bug" if before else f"is not a test of {target}"
        print(f"{mutant.name}: NOT TRIED, since {mutant.test} {problem}", flush=True)
        return False
    caught = not all(passes(mutant.name))
    lines = [f"{mutant.name}: {'caught' if caught else 'SURVIVED'}"]
    lines += [f"    {test}" for test in failures(programs, mutant.name, also)]
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
    return caught


def failures(programs: dict[Target, str], switch: str, filters: list[str]) -> list[str]:
    """The tests in any of the programs that match a filter and fail."""
    return [
        test
        for target, program in programs.items()
        if filters
        for test, ok in run_tests(program, target, {"MUTANT": switch}, filters).items()
        if not ok
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names",
        nargs="*",
        help="the mutants to try, or whole files such as `views` (default: all)",
    )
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

    mutants = load()
    names = {Path(name).stem for name in options.names}
    if unknown := names - {name for it in mutants for name in (it.name, it.group)}:
        parser.error(f"no mutant or file is called {', '.join(sorted(unknown))}")
    chosen = [it for it in mutants if not names or names & {it.name, it.group}]
    # Whole files go into the build, so that trying another mutant of one compiles nothing.
    groups = {it.group for it in chosen}
    built = [it for it in mutants if it.group in groups]
    texts = mutate(built)
    if options.check:
        print(f"all {len(built)} mutants fit the code")
        return

    copy_workspace(texts)
    programs = build({judge(it) for it in (built if options.also else chosen)})
    if failed := failures(programs, "", options.also):
        sys.exit(f"these fail without any bug: {', '.join(failed)}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = pool.map(lambda it: is_caught(it, programs, options.also), chosen)
    if missed := [it.name for it, ok in zip(chosen, caught, strict=True) if not ok]:
        sys.exit(f"these were not caught: {', '.join(missed)}")
    print(f"all {len(chosen)} mutants were caught")


if __name__ == "__main__":
    main()
