//! What only the emulator can show: it counts the driver's calls, and can be an old, small or faulty GPU.

mod hot_path;
mod process;
mod ranks;
