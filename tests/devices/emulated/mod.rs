//! What only the host stand-in can show: it counts the driver's calls, and plays cards that are old, small or wrong.

mod hot_path;
mod process;
mod ranks;
