//! `backup`, and the commands that work on files alone: `restore`, `recover` and `inspect`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use entente::{Recovery, StoredNode, block_on};
use indicatif::HumanBytes;
use serde_json::json;

use crate::connection::Connection;
use crate::failure::{Done, Exit, Failure};
use crate::output::{Output, list, note, or_dash, print, progress, table, text};
use crate::settings::{settings_json, settings_rows};

/// Puts the path in front of a failure.
fn at<E: Into<Failure>>(path: &Path) -> impl Fn(E) -> Failure {
    move |error| error.into().about(path.display())
}

fn read_backup(path: &Path) -> Done<entente::Backup> {
    let file = File::open(path).map_err(at(path))?;
    let shown = progress("reading the backup: {bytes} of {total_bytes}");
    shown.set_length(file.metadata()?.len());
    entente::Backup::read_from(BufReader::new(shown.wrap_read(file))).map_err(at(path))
}

fn describe_backup(backup: &entente::Backup, out: Output) -> Done {
    let [revision, floor] = [backup.revision(), backup.token_floor()].map(|it| it.to_string());
    out.either(
        || json!({ "revision": revision, "rows": backup.rows(), "token_floor": floor }),
        || {
            let rows =
                [["revision", &revision], ["rows", &backup.rows().to_string()], ["token floor", &floor]];
            table(None, rows.map(|row| row.map(String::from)))
        },
    )
}

#[derive(clap::Args)]
pub(crate) struct Backup {
    /// The file. One that is there is replaced whole or not at all
    file: PathBuf,
}

impl Backup {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let node = connection.connect()?;
        let shown = progress("fetching: {human_pos} rows so far");
        let backup = block_on(node.backup_with_progress(|rows| shown.set_position(rows)))?;
        drop(shown);
        let shown = progress("writing the file");
        backup.save(&self.file)?;
        drop(shown);
        describe_backup(&backup, out)
    }
}

fn carry_out(recovery: Recovery, directory: &Path, out: Output) -> Done {
    let (id, floor, shown) = (recovery.id(), recovery.token_floor(), progress("writing the data directory"));
    recovery.carry_out().map_err(at(directory))?;
    drop(shown);
    out.either(
        || json!({ "id": id, "token_floor": floor.to_string() }),
        || {
            print(format_args!(
                "Start node {id} on it. Then start the others on empty directories, and add them."
            ))
        },
    )
}

#[derive(clap::Args)]
pub(crate) struct Restore {
    /// The backup
    file: PathBuf,
    /// The data directory, which must be empty or absent
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// The id of the node that will run on it
    #[arg(long, default_value_t = 1)]
    id: u64,
}

impl Restore {
    pub(crate) fn run(self, cluster: &str, out: Output) -> Done {
        let Self { file, directory, id } = self;
        let recovery =
            Recovery::from_backup(read_backup(&file)?, &directory, id, cluster).map_err(at(&directory))?;
        note(&recovery);
        carry_out(recovery, &directory, out)
    }
}

#[derive(clap::Args)]
pub(crate) struct Recover {
    /// The data directory of the survivor, whose node has stopped
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Don't ask
    #[arg(long)]
    yes: bool,
}

impl Recover {
    pub(crate) fn run(self, out: Output) -> Done {
        let shown = progress("reading the data directory");
        let recovery = Recovery::from_survivor(&self.directory).map_err(at(&self.directory))?;
        drop(shown);
        note(&recovery);
        if !self.yes {
            note("This can't be undone. Type `yes` to go on.");
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            if !answer.trim().eq_ignore_ascii_case("yes") {
                return Err(Failure::new(Exit::Failed, "the answer wasn't `yes`, so nothing was changed"));
            }
        }
        carry_out(recovery, &self.directory, out)
    }
}

#[derive(clap::Args)]
pub(crate) struct Inspect {
    /// A data directory or a backup. Nothing in it is changed
    path: PathBuf,
}

impl Inspect {
    pub(crate) fn run(self, out: Output) -> Done {
        if self.path.is_file() {
            return describe_backup(&read_backup(&self.path)?, out);
        }
        let shown = progress("reading the data directory");
        let node = StoredNode::inspect(&self.path).map_err(at(&self.path))?;
        drop(shown);
        let json = || {
            let replica = node.replica.as_ref().map(|copy| {
                json!({
                    "revision": copy.revision.to_string(),
                    "confirmed_revision": copy.confirmed_revision.to_string(),
                    "rows": copy.rows,
                    "size": copy.size,
                    "undecided": copy.undecided,
                })
            });
            json!({
                "id": node.id,
                "cluster_name": node.cluster_name,
                "cluster": node.cluster,
                "epoch": node.epoch,
                "token_floor": node.token_floor.to_string(),
                "voters": node.voters,
                "removed": node.removed,
                "settings": node.settings.as_ref().map(settings_json),
                "replica": replica,
            })
        };
        let replica = node.replica.as_ref().map_or("no copy".into(), |copy| {
            let (size, undecided) = (HumanBytes(copy.size), copy.undecided);
            format!(
                "revision {}, {size}; rows: {}; undecided transactions: {undecided}",
                copy.revision, copy.rows
            )
        });
        let rows = [
            ("node", node.id.to_string()),
            ("cluster", format!("{} ({})", text(&node.cluster_name), or_dash(node.cluster.as_ref()))),
            ("epoch", node.epoch.to_string()),
            ("token floor", node.token_floor.to_string()),
            ("voters", list(&node.voters)),
            ("removed", list(&node.removed)),
            ("replicated store", replica),
        ];
        let rows = rows.into_iter().map(|(name, value)| [name.into(), value]);
        out.either(json, || table(None, rows.chain(node.settings.iter().flat_map(settings_rows))))
    }
}
