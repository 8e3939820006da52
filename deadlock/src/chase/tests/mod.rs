//! Edge chasing over an ideal lock service, whose whole state says who really is deadlocked.

mod scripted;
mod world;
