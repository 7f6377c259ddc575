//! The arithmetic that every benchmark reports with.
//!
//! A shared machine changes speed for seconds at a time. So contestants take short turns, round
//! after round, and a ratio is the median of each round's own ratio.

#[cfg(feature = "race")]
pub mod serving;

/// Measures each of `contestants` once per round, starting each round with the next one.
/// Returns each contestant's samples.
pub fn interleave(
    contestants: usize,
    rounds: usize,
    mut measure: impl FnMut(usize) -> f64,
) -> Vec<Vec<f64>> {
    let mut samples = vec![Vec::new(); contestants];
    for round in 0..rounds {
        for contestant in (0..contestants).map(|turn| (round + turn) % contestants) {
            samples[contestant].push(measure(contestant));
        }
    }
    samples
}

/// The middle value.
pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// The median of `theirs / ours` over the rounds.
pub fn ratio(theirs: &[f64], ours: &[f64]) -> f64 {
    median(
        &theirs
            .iter()
            .zip(ours)
            .map(|(theirs, ours)| if theirs == ours { 1.0 } else { theirs / ours })
            .collect::<Vec<_>>(),
    )
}

/// A process's resident memory.
pub fn resident_mib(process: u32) -> std::io::Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kib = field.and_then(|field| field.split_whitespace().next()?.parse::<f64>().ok());
    Ok(kib.ok_or(std::io::ErrorKind::NotFound)? / 1024.0)
}
