//! Counts, sizes and times for people.

pub(crate) use mila_core::memory::show_bytes;

/// A duration such as `42s`, `3m07s` or `2h05m`.
pub(crate) fn show_duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        whole @ ..60 => format!("{whole}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// A number with thousands separators, such as `1,234,567`.
pub(crate) fn grouped(number: usize) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}
