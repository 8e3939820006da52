//! RocksDB's `TransactionDB`, through the C interface of the system's library.
//!
//! The library is loaded when it is needed, so the benchmark builds and runs without it.

#![expect(unsafe_code, reason = "it calls C")]

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use libloading::Library;

use super::{Bank, decode, key};
use crate::process::Missing;

type Handle = *mut c_void;
type Failure = *mut *mut c_char;

/// Declares functions of `rocksdb/c.h`, less their prefix.
macro_rules! api {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        impl Api {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: loading it runs only RocksDB's own initialisers, the types are those of its header,
                // and the library is kept for as long as the pointers into it.
                unsafe {
                    let library = Library::new("librocksdb.so")?;
                    Ok(Self { $($name: *library.get(concat!("rocksdb_", stringify!($name)))?,)* _library: library })
                }
            }
        }
    };
}

api! {
    options_create() -> Handle;
    options_set_create_if_missing(Handle, u8);
    options_optimize_for_point_lookup(Handle, u64);
    options_set_recycle_log_file_num(Handle, usize);
    readoptions_create() -> Handle;
    writeoptions_create() -> Handle;
    writeoptions_set_sync(Handle, u8);
    transactiondb_options_create() -> Handle;
    transactiondb_open(Handle, Handle, *const c_char, Failure) -> Handle;
    transactiondb_close(Handle);
    transaction_options_create() -> Handle;
    transaction_begin(Handle, Handle, Handle, Handle) -> Handle;
    transaction_get_for_update(Handle, Handle, *const u8, usize, *mut usize, u8, Failure) -> *mut u8;
    transaction_put(Handle, *const u8, usize, *const u8, usize, Failure);
    transaction_commit(Handle, Failure);
    transaction_destroy(Handle);
    free(*mut c_void);
}

/// The option objects are never freed: a run makes only a few.
pub(crate) struct RocksDb {
    api: &'static Api,
    database: Handle,
    read: Handle,
    write: Handle,
    transaction: Handle,
}

// SAFETY: a database is made for use by many threads, and the options are only read.
unsafe impl Sync for RocksDb {}

fn checked<T>(call: impl FnOnce(Failure) -> T) -> Result<T> {
    let mut failure = null_mut();
    let result = call(&raw mut failure);
    if !failure.is_null() {
        // SAFETY: RocksDB has put a C string there. It is leaked, as the run ends now.
        bail!("RocksDB said {:?}", unsafe { CStr::from_ptr(failure) });
    }
    Ok(result)
}

impl RocksDb {
    pub(crate) fn open(directory: &Path, synced: bool) -> Result<Self> {
        static API: OnceLock<Option<Api>> = OnceLock::new();
        let api = API.get_or_init(|| Api::load().ok()).as_ref();
        let api = api.ok_or(Missing::package("librocksdb.so", "librocksdb-dev"))?;
        let path = CString::new(directory.as_os_str().as_bytes())?;
        // SAFETY: each handle is live, and of the kind that the function takes.
        unsafe {
            let (options, write) = ((api.options_create)(), (api.writeoptions_create)());
            (api.options_set_create_if_missing)(options, 1);
            (api.options_optimize_for_point_lookup)(options, 64);
            (api.options_set_recycle_log_file_num)(options, 2);
            (api.writeoptions_set_sync)(write, synced.into());
            let locking = (api.transactiondb_options_create)();
            let database =
                checked(|failure| (api.transactiondb_open)(options, locking, path.as_ptr(), failure))?;
            let (read, transaction) = ((api.readoptions_create)(), (api.transaction_options_create)());
            Ok(Self { api, database, read, write, transaction })
        }
    }

    fn transact<T>(&self, body: impl FnOnce(&Transaction<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: the database and the options are live.
        let handle =
            unsafe { (self.api.transaction_begin)(self.database, self.write, self.transaction, null_mut()) };
        let txn = Transaction(self, handle);
        let result = body(&txn)?;
        // SAFETY: the transaction is live until it is dropped.
        checked(|failure| unsafe { (self.api.transaction_commit)(handle, failure) }).map(|()| result)
    }
}

impl Drop for RocksDb {
    fn drop(&mut self) {
        // SAFETY: every transaction borrows the database, so none is left.
        unsafe { (self.api.transactiondb_close)(self.database) }
    }
}

struct Transaction<'a>(&'a RocksDb, Handle);

impl Transaction<'_> {
    fn get_for_update(&self, account: u32) -> Result<i64> {
        let (RocksDb { api, read, .. }, key, mut length) = (self.0, key(account), 0);
        // SAFETY: the handles are live. The value is null or has `length` bytes, and is ours to free.
        unsafe {
            let value = checked(|failure| {
                (api.transaction_get_for_update)(
                    self.1,
                    *read,
                    key.as_ptr(),
                    key.len(),
                    &raw mut length,
                    1,
                    failure,
                )
            })?;
            let balance = decode((!value.is_null()).then(|| std::slice::from_raw_parts(value, length)));
            (api.free)(value.cast());
            balance
        }
    }

    fn put(&self, account: u32, balance: i64) -> Result<()> {
        let (put, key, value) = (self.0.api.transaction_put, key(account), balance.to_le_bytes());
        // SAFETY: the transaction is live, and copies the key and the value.
        checked(|failure| unsafe {
            put(self.1, key.as_ptr(), key.len(), value.as_ptr(), value.len(), failure)
        })
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        // SAFETY: it is live, and not used again.
        unsafe { (self.0.api.transaction_destroy)(self.1) }
    }
}

impl Bank for RocksDb {
    /// It locks in the order of the keys, so it needs neither deadlock detection nor retries.
    fn transfer(&self, from: u32, to: u32) -> Result<()> {
        let mut changes = [(from, -1), (to, 1)];
        changes.sort_unstable();
        self.transact(|txn| {
            changes
                .into_iter()
                .try_for_each(|(account, change)| txn.put(account, txn.get_for_update(account)? + change))
        })
    }

    fn fill(&self, accounts: u32, balance: i64) -> Result<()> {
        self.transact(|txn| (0..accounts).try_for_each(|account| txn.put(account, balance)))
    }

    fn balance(&self, account: u32) -> Result<i64> {
        self.transact(|txn| txn.get_for_update(account))
    }
}
