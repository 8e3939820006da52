//! Coordination among the copies of a service, with no server to run.
