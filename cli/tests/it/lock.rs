//! `entente lock`.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Cluster, Ran, Running, entente, free_address, until};

/// It says its token, and leaves behind a process that shares its output. So the output ends only when both have.
/// `timeout` puts that in a process group of its own.
const STUBBORN: &str = "trap '' TERM; timeout 600 sh -c 'echo $ENTENTE_TOKEN; sleep 600' & wait";

fn script(cluster: &Cluster, flags: &[&str], script: &str) -> Running {
    let arguments = [&["lock", "job"], flags, &["--", "sh", "-c", script]].concat();
    Running::start(cluster.command(&arguments).stderr(Stdio::null()))
}

/// The same command, with SIGINT not ignored. A script that runs the tests with `&` has them ignore it.
fn interruptible(command: &Command) -> Command {
    let mut env = Command::new("env");
    env.arg("--default-signal=INT").arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => env.env(name, value),
            None => env.env_remove(name),
        };
    }
    env
}

fn next_token(cluster: &Cluster) -> u64 {
    cluster.run("lock job -- printenv ENTENTE_TOKEN").ok().trim().parse().unwrap()
}

#[test]
fn the_program_gets_its_input_its_token_and_the_signals_and_gives_its_status() {
    let cluster = Cluster::start(1, &["--lease", "4s"]);
    let run =
        |script: &str| Ran::fed(&mut cluster.command(&["lock", "job", "--", "sh", "-c", script]), b"fed");
    assert_eq!(run("cat; echo \" $ENTENTE_LOCK\"").ok(), "fed job\n");
    assert_eq!([run("exit 7").code, run("kill -9 $$").code, run("kill -PIPE $$").code], [7, 137, 141]);
    assert!(next_token(&cluster) < next_token(&cluster));
    cluster.run("lock job -- no-such-program").fails(127, "no-such-program");
    cluster.run("lock job -- /").fails(126, "could not run /");
    // What it leaves behind would run without the lock. `Ran` waits for all who share the output.
    assert_eq!(run("(sleep 20; echo alive) & echo done").ok(), "done\n");

    let mut job =
        script(&cluster, &[], "trap 'echo got it; exit 9' USR1; echo waiting; while :; do sleep 0.05; done");
    assert_eq!(job.line(), "waiting");
    cluster.run("lock job --no-wait -- true").fails(124, "`job` is busy");
    cluster.run("lock job --wait 10ms -- true").fails(124, "timed out");
    let mut waiter =
        Running::start(&mut interruptible(&cluster.command(&["lock", "job", "--", "echo", "ran"])));
    until("it waits", || cluster.run("locks").out.contains("waits"));
    waiter.signal(Signal::SIGINT);
    assert_eq!((waiter.code(), waiter.rest()), (None, String::new()), "it dies of the signal");

    job.signal(Signal::SIGUSR1);
    assert_eq!((job.line(), job.code()), ("got it".into(), Some(9)));
    assert_eq!(cluster.run("locks job --exact").code, 4);
}

#[test]
fn readers_run_together_and_writers_alone() {
    let cluster = Cluster::start(1, &["--lease", "4s"]);
    let mut readers = [(); 2].map(|()| script(&cluster, &["--shared"], "echo reading; exec sleep 600"));
    readers.iter_mut().for_each(|reader| assert_eq!(reader.line(), "reading"));
    readers.iter().for_each(|reader| reader.signal(Signal::SIGTERM));
    readers.iter_mut().for_each(|reader| assert_eq!(reader.code(), Some(143)));

    let counter = cluster.path("counter").display().to_string();
    let add = format!("n=$(cat {counter} 2>/dev/null || echo 0); sleep 0.05; echo $((n + 1)) > {counter}");
    let writers = [(); 8].map(|()| script(&cluster, &[], &add));
    writers.into_iter().for_each(|mut writer| assert_eq!(writer.code(), Some(0)));
    assert_eq!(std::fs::read_to_string(counter).unwrap(), "8\n");
}

#[test]
fn the_program_and_its_children_end_when_the_lock_is_revoked_or_the_cluster_is_gone() {
    let mut cluster = Cluster::start(1, &["--lease", "2s"]);
    let mut job = script(&cluster, &[], STUBBORN);
    let token = job.line();
    assert!(cluster.run(&format!("revoke job --token {token}")).ok().contains("`sh` in entente["));
    assert_eq!((job.rest(), job.code()), (String::new(), Some(123)));

    let polite = "trap 'echo cleaned up; exit 0' TERM; echo working; while :; do sleep 0.05; done";
    let mut job = script(&cluster, &["--grace", "30s"], polite);
    assert_eq!(job.line(), "working");
    cluster.run("revoke job").ok();
    assert_eq!((job.rest(), job.code()), ("cleaned up\n".into(), Some(123)));

    let mut job = script(&cluster, &[], STUBBORN);
    job.line();
    cluster.nodes.clear();
    assert_eq!((job.rest(), job.code()), (String::new(), Some(123)));
}

#[test]
fn the_program_and_its_children_end_when_the_command_is_killed_or_stopped() {
    let cluster = Cluster::start(1, &[]);
    let diary = cluster.path("diary").display().to_string();
    // A child of the program writes the token again and again, for as long as it lives.
    let scribble = format!(
        "timeout 600 sh -c 'echo begun; while :; do echo $ENTENTE_TOKEN >> {diary}; sleep 0.01; done' & wait"
    );
    for (signal, code) in [(Signal::SIGKILL, None), (Signal::SIGSTOP, Some(123))] {
        let mut job = script(&cluster, &[], &scribble);
        assert_eq!(job.line(), "begun");
        job.signal(signal);
        let next = format!("echo $ENTENTE_TOKEN >> {diary}; sleep 0.3");
        assert_eq!(script(&cluster, &[], &next).code(), Some(0));
        job.signal(Signal::SIGCONT);
        assert_eq!((job.rest(), job.code()), (String::new(), code));
    }
    let tokens =
        Vec::from_iter(std::fs::read_to_string(diary).unwrap().lines().map(|it| it.parse::<u64>().unwrap()));
    assert!(tokens.len() > 4 && tokens.is_sorted(), "a program wrote after the next had: {tokens:?}");
}

/// The command, started by `starter` with these arguments before it.
fn under(starter: &str, arguments: &[&str], cluster: &Cluster) -> Command {
    let mut command = Command::new(starter);
    command
        .args(arguments)
        .env("ENTENTE_CONNECT", &cluster.addresses[0])
        .env("ENTENTE_TIMEOUT", "30s")
        .env("E", env!("CARGO_BIN_EXE_entente"));
    command
}

#[test]
fn a_signal_that_it_was_started_to_ignore_does_not_end_its_wait() {
    let cluster = Cluster::start(1, &["--lease", "4s"]);
    let guard = cluster.client().lock("job").unwrap();
    let mut job =
        Running::start(&mut under("sh", &["-c", "trap '' HUP; exec $E lock job -- echo it ran"], &cluster));
    until("it waits", || cluster.run("locks").out.contains("waits"));
    job.signal(Signal::SIGHUP);
    assert!(cluster.run("locks").out.contains("waits"));
    drop(guard);
    assert_eq!((job.line(), job.code()), ("it ran".into(), Some(0)));
}

#[cfg(target_os = "linux")]
#[test]
fn on_a_terminal_the_program_reads_what_is_typed_and_ctrl_z_costs_no_lock() {
    let cluster = Cluster::start(1, &["--lease", "2s"]);
    let session = "$E lock job -- sh -c 'echo sleeps; sleep 3; read x; echo first $x'; echo status $?
        $E lock job -- sh -c 'echo behind; read x; echo second $x' & read x; fg >/dev/null; read x; echo third $x";
    let pty = nix::pty::openpty(None, None).unwrap();
    let mut shell = under("setsid", &["--ctty", "sh", "-mc", session], &cluster);
    let mut shell = Running::start(shell.stderr(pty.slave.try_clone().unwrap()).stdin(pty.slave));
    let mut keyboard = File::from(pty.master);
    let script = [
        ("sleeps", "\x1a"),
        ("", "a\n"),
        ("first a", ""),
        ("status 0", ""),
        ("behind", "\nb\n"),
        ("second b", "c\n"),
        ("third c", ""),
    ];
    for (shown, typed) in script {
        if !shown.is_empty() {
            assert_eq!(shell.line(), shown);
        }
        keyboard.write_all(typed.as_bytes()).unwrap();
    }
    assert_eq!(shell.code(), Some(0));
}

/// The program kills the command as the first thing that it does, from a process group of its own.
#[cfg(target_os = "linux")]
#[test]
fn the_program_ends_however_soon_the_command_is_killed() {
    let cluster = Cluster::start(1, &[]);
    let starter = r#"exec $E lock $0 -- sh -c "timeout 30 sh -c 'kill -9 $$; sleep 20; echo alive'; :""#;
    for nth in 0..40 {
        let mut job = Running::start(&mut under("sh", &["-c", starter, &nth.to_string()], &cluster));
        assert_eq!((job.rest(), job.code()), (String::new(), None));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_daemon_that_has_left_its_parent_and_its_session_ends_with_the_program() {
    let cluster = Cluster::start(1, &["--lease", "2s"]);
    let program = "echo $PPID; setsid --fork sh -c 'echo begun; sleep 20; echo alive'; read line";
    for (end, code) in [("exit", Some(0)), ("revoke", Some(123)), ("watchdog", Some(125)), ("command", None)]
    {
        let (input, mut keyboard) = std::io::pipe().unwrap();
        let mut job =
            Running::start(cluster.command(&["lock", "job", "--", "sh", "-c", program]).stdin(input));
        let watchdog = Pid::from_raw(job.line().parse().unwrap());
        assert_eq!(job.line(), "begun");
        match end {
            "exit" => keyboard.write_all(b"\n").unwrap(),
            "revoke" => drop(cluster.run("revoke job").ok()),
            "watchdog" => kill(watchdog, Signal::SIGKILL).unwrap(),
            _ => job.signal(Signal::SIGKILL),
        }
        assert_eq!((job.rest(), job.code()), (String::new(), code), "{end}");
    }
}

/// A shell that replaces itself with the command leaves its children to it. Here one of those leaves an orphan.
#[cfg(target_os = "linux")]
#[test]
fn what_the_command_was_started_beside_is_left_alone() {
    let cluster = Cluster::start(1, &["--lease", "4s"]);
    let starter = "exec 3<&0; (read go <&3; cat <&3 &) &
        exec $E lock job -- sh -c 'echo $PPID; sleep 20; echo alive'";
    let (input, mut keyboard) = std::io::pipe().unwrap();
    let mut job = Running::start(under("sh", &["-c", starter], &cluster).stdin(input));
    let watchdog = Pid::from_raw(job.line().parse().unwrap());
    keyboard.write_all(b"go\nhere\n").unwrap();
    assert_eq!(job.line(), "here");
    kill(watchdog, Signal::SIGKILL).unwrap();
    assert_eq!(job.code(), Some(125));
    keyboard.write_all(b"still here").unwrap();
    drop(keyboard);
    assert_eq!(job.rest(), "still here");
}

#[cfg(target_os = "linux")]
#[test]
fn the_status_is_the_programs_whatever_it_does_with_sessions_and_signals() {
    let cluster = Cluster::start(1, &["--lease", "4s"]);
    let code = |script| Ran::of(&mut under("sh", &["-c", script], &cluster)).code;
    assert_eq!(code("$E lock job -- setsid sh -c 'sleep 0.1; exit 7'"), 7);
    assert_eq!(code("env --ignore-signal=CHLD $E lock job -- sh -c 'exit 7'"), 7);
    assert_eq!(code("$E lock job -- sh -c 'kill -STOP $PPID; exit 7'"), 7);
    assert_eq!(code("$E lock job -- sh -c 'kill -35 $$'"), 128 + 35);

    let mut job = script(&cluster, &[], "exec setsid sh -c 'echo alone; exec sleep 20'");
    assert_eq!(job.line(), "alone");
    job.signal(Signal::SIGTERM);
    assert_eq!(job.code(), Some(143));
}

#[test]
fn a_failure_of_its_own_has_a_code_of_its_own() {
    let arguments = ["lock", "job", "--timeout", "300ms", "--connect", &free_address(), "--", "true"];
    Ran::of(&mut entente(&arguments)).fails(125, "can't reach the cluster");
    Ran::of(&mut entente(&["watchdog", "0", "1"])).fails(2, "only `entente lock`");
    Ran::of(&mut entente(&["launcher", "--", "true"])).fails(2, "only `entente lock`");
}
