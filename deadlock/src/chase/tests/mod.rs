//! Edge chasing over an ideal lock service, whose whole state says who really is deadlocked.

mod faults;
mod scripted;
mod world;
