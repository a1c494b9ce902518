//! Generates a spec, a plugin manifest and settings from the input, and asserts that validating
//! them stays within the limits on CPU time, memory and diagnostics.
#![no_main]

use std::fs;
use std::time::Duration;

use heddle::base::error::Error;
use heddle_fuzz::generator::Generator;
use heddle_fuzz::sample::{FLOW, MANIFEST, PLUGIN, validate_bundle};

/// The limit is 2 s. Coverage instrumentation and debug assertions make the code slower.
const MAX_CPU_TIME: Duration = Duration::from_secs(2 * 3);
const MAX_MEMORY_KIB: u64 = 200 << 10;
const MAX_DIAGNOSTIC_BYTES: usize = 100_000;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut generator = Generator::new(bytes);
    let documents = [
        (FLOW, generator.generate_spec()),
        (PLUGIN, generator.generate_plugin()),
        (MANIFEST, generator.generate_manifest()),
    ];
    // Resets VmHWM. Without /proc, the time and the memory read as 0.
    let _ = fs::write("/proc/self/clear_refs", "5");
    let (start_time, start_memory) = (get_cpu_time(), get_memory_kib("VmRSS:"));
    let diagnostics =
        match validate_bundle(&documents.each_ref().map(|(name, text)| (*name, text.as_bytes()))) {
            Ok(plan) => plan.warnings,
            Err(error) => error.to_truncated_list(),
        };
    let cpu_time = get_cpu_time() - start_time;
    let memory_kib = get_memory_kib("VmHWM:").saturating_sub(start_memory);
    let messages: Vec<_> = diagnostics.iter().map(Error::to_string).collect();
    assert!(cpu_time <= MAX_CPU_TIME, "validation took {cpu_time:?}: {:?}", messages.first());
    assert!(
        memory_kib <= MAX_MEMORY_KIB,
        "validation took {memory_kib} KiB: {:?}",
        messages.first()
    );
    assert!(messages.concat().len() <= MAX_DIAGNOSTIC_BYTES);
    assert!(
        !messages.concat().contains("invalid JSON: expected"),
        "the generator is wrong: {messages:?}"
    );
});

fn get_cpu_time() -> Duration {
    let statistics = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(statistics.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0))
}

fn get_memory_kib(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    value.and_then(|value| value.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0)
}
