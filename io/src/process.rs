//! What this process is called.

use std::path::Path;

/// The program, the process id and the host, as in `billing[4711]@web-0`.
pub fn process_name() -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    let program = Path::new(&program).file_name().unwrap_or_default().to_string_lossy();
    let host = cfg_select! {
        unix => { rustix::system::uname().nodename().to_string_lossy().into_owned() }
        _ => { std::env::var("COMPUTERNAME").unwrap_or_default() }
    };
    format!("{program}[{}]@{host}", std::process::id())
}
