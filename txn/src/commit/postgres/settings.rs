//! Putting a session's settings back after a transaction.
//!
//! `PREPARE TRANSACTION` keeps a plain `SET`, as `COMMIT` does. So the session's own settings are read before
//! `BEGIN`, and the query that ends the transaction also resets everything and sets those again. Being one query,
//! it runs in one session even behind a pooler.
//!
//! PostgreSQL can reset custom settings such as `app.tenant`, but can't list them. Those that are put back are
//! the ones that the database's schema reads, and the ones that the user names.
//!
//! Names and values travel in hexadecimal, so that no text of theirs is ever read as SQL.

use tokio_postgres::SimpleQueryRow;

use super::error::QueryError;

/// Lists the custom settings that the database's functions, policies, views and column defaults read.
///
/// Printing a policy or a view locks its tables, so only those are printed whose stored form has a call to
/// `current_setting`, which has the object ids 2077 and 3294.
pub(super) const MENTIONED: &str = r"
    SELECT DISTINCT found[1] FROM (
        SELECT prosrc FROM pg_proc WHERE prosrc ILIKE '%current_setting%'
        UNION ALL SELECT concat(pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
            FROM pg_policy WHERE concat(polqual, polwithcheck) ~ ':funcid (2077|3294) '
        UNION ALL SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_action::text ~ ':funcid (2077|3294) '
        UNION ALL SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adbin::text ~ ':funcid (2077|3294) '
    ) sources (source), regexp_matches(source, $$current_setting\s*\(\s*'+(\w+(?:\.\w+)+)'$$, 'gi') found";

/// The settings that one session had made for itself.
pub(super) struct SessionSettings {
    /// The session's process on the server. Behind a pooler, a connection has another from time to time.
    pid: i32,
    /// The statements that put them back.
    pub(super) restore: String,
}

fn from_hex(hex: &str) -> String {
    format!("convert_from(decode('{hex}', 'hex'), 'UTF8')")
}

/// An SQL expression for any text.
fn text(text: &str) -> String {
    from_hex(&text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// A statement that fails if this role may not read the setting.
pub(super) fn try_reading(name: &str) -> String {
    format!("SELECT current_setting({}, true)", text(name))
}

impl SessionSettings {
    /// A statement whose rows are for [`Self::read`]. Reading `pg_settings` takes most of a millisecond, so it
    /// does nothing in the session whose settings are `known`.
    ///
    /// The role comes last, since setting the others may need the rights of the user who logged in.
    pub(super) fn query(custom: &[String], known: Option<&Self>) -> String {
        let custom: String = custom.iter().map(|name| format!("({}, 0), ", text(name))).collect();
        let known = known.map_or(0, |settings| settings.pid);
        format!(
            "SELECT encode(convert_to(name, 'UTF8'), 'hex'), encode(convert_to(current_setting(name), 'UTF8'), 'hex') \
             FROM (SELECT name, 0 FROM pg_settings WHERE source = 'session' \
                   AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable') \
                   UNION ALL VALUES {custom}('session_authorization', 1), ('role', 2)) names (name, place) \
             WHERE pg_backend_pid() <> {known} AND current_setting(name, true) IS NOT NULL ORDER BY place"
        )
    }

    pub(super) fn read(pid: i32, rows: &[SimpleQueryRow]) -> Result<Self, QueryError> {
        let pair = |row: &SimpleQueryRow| {
            let hex =
                |at: usize| row.try_get(at).ok()?.filter(|it| it.bytes().all(|c| c.is_ascii_hexdigit()));
            Some(format!("({}, {})", from_hex(hex(0)?), from_hex(hex(1)?)))
        };
        let pairs = rows.iter().map(pair).collect::<Option<Vec<_>>>().ok_or_else(QueryError::unreadable)?;
        // `RESET ALL` leaves out the session's user and its role.
        let restore = format!(
            "RESET ALL; RESET SESSION AUTHORIZATION; RESET ROLE; \
             SELECT count(set_config(name, value, false)) FROM (VALUES {}) settings (name, value) \
             WHERE current_setting(name, true) IS DISTINCT FROM value",
            pairs.join(", ")
        );
        Ok(Self { pid, restore })
    }
}
