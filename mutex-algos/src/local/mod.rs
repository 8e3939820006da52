//! Locks, a semaphore and a bounded buffer for the threads and tasks of one process.
