//! Counters, and their Prometheus text format.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{ApiError, ServedAgent};
use crate::base::error::ErrorKind;
use crate::base::event::{Event, NodeEvent};
use crate::lock;
use crate::runtime::RunOutcome;
use crate::service::model::TokenUsage;

/// The upper bounds of the latency histogram, in milliseconds.
const DURATION_BUCKETS_MS: [u64; 12] =
    [5, 25, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 120_000, 600_000];
const RUN_STATUSES: [&str; 3] = ["completed", "failed", "suspended"];
/// The unit of the CPU times in `/proc`: `USER_HZ` is 100 on every Linux architecture.
const MICROSECONDS_PER_TICK: u64 = 10_000;

#[derive(Default)]
pub struct Metrics {
    accepted_run_count: AtomicU64,
    rejected_run_count: AtomicU64,
    reload_failure_count: AtomicU64,
    response_counts: Mutex<Vec<(u16, u64)>>,
    agents: Mutex<Vec<AgentMetrics>>,
}

#[derive(Default)]
struct AgentMetrics {
    name: String,
    /// Indexed like `RUN_STATUSES`.
    run_counts: [u64; 3],
    /// Cumulative, and indexed like `DURATION_BUCKETS_MS`.
    bucket_counts: [u64; DURATION_BUCKETS_MS.len()],
    total_duration_us: u64,
    usage: TokenUsage,
    failed_tool_call_count: u64,
    error_counts: Vec<(&'static str, u64)>,
}

/// What the events of one run add up to.
#[derive(Clone, Copy, Default)]
pub struct RunStatistics {
    pub usage: TokenUsage,
    failed_tool_call_count: u64,
}

impl RunStatistics {
    pub fn record_event(&mut self, event: Event<'_>) {
        match event {
            Event::Node(_, NodeEvent::ModelCall { usage, .. }) => {
                self.usage.add(TokenUsage::from_json(usage))
            }
            Event::Node(_, NodeEvent::ToolResult { result: Err(_), .. }) => {
                self.failed_tool_call_count += 1;
            }
            Event::Node(node, NodeEvent::Error { error, .. })
                if error.kind() == ErrorKind::Tool && node.type_name == "ToolNode" =>
            {
                self.failed_tool_call_count += 1;
            }
            _ => {}
        }
    }
}

impl Metrics {
    /// Starts the series of `agents` at zero, so that `rate()` includes their first run.
    pub fn new(agents: &[Arc<ServedAgent>]) -> Self {
        let agents = agents.iter().map(|agent| AgentMetrics::new(&agent.name));
        Self { agents: Mutex::new(agents.collect()), ..Self::default() }
    }

    pub fn record_admission(&self, is_accepted: bool) {
        let counter = if is_accepted { &self.accepted_run_count } else { &self.rejected_run_count };
        counter.fetch_add(1, Relaxed);
    }

    pub fn record_reload_failure(&self) {
        self.reload_failure_count.fetch_add(1, Relaxed);
    }

    pub fn record_response(&self, status: u16) {
        increment_count(&mut lock(&self.response_counts), status);
    }

    pub fn record_run(
        &self,
        agent_name: &str,
        outcome: &RunOutcome,
        statistics: RunStatistics,
        duration: Duration,
    ) {
        let mut agents = lock(&self.agents);
        let index = agents.iter().position(|agent| agent.name == agent_name).unwrap_or_else(|| {
            agents.push(AgentMetrics::new(agent_name));
            agents.len() - 1
        });
        let agent = &mut agents[index];
        let status_index = match outcome {
            RunOutcome::Completed { save_error: None, .. } => 0,
            RunOutcome::Completed { save_error: Some(error), .. }
            | RunOutcome::Failed { error, .. } => {
                increment_count(
                    &mut agent.error_counts,
                    ApiError::from_run_error(error).error_type,
                );
                1
            }
            RunOutcome::Suspended(_) => 2,
        };
        agent.run_counts[status_index] += 1;
        let duration_us = duration.as_micros() as u64;
        for (count, bound_ms) in agent.bucket_counts.iter_mut().zip(DURATION_BUCKETS_MS) {
            *count += u64::from(duration_us <= bound_ms * 1000);
        }
        agent.total_duration_us += duration_us;
        agent.usage.add(statistics.usage);
        agent.failed_tool_call_count += statistics.failed_tool_call_count;
    }

    /// Returns every metric in the Prometheus text format.
    #[rustfmt::skip]
    pub fn format_metrics(&self, active_run_count: usize, max_runs: usize) -> String {
        let mut text = Exposition::default();
        let saturation = format_millionths((active_run_count * 1_000_000 / max_runs) as u64);
        text.add_scalar("heddle_active_runs", "Runs in progress.", &active_run_count);
        text.add_scalar("heddle_max_concurrent_runs", "The limit on runs in progress.", &max_runs);
        text.add_scalar("heddle_run_saturation", "Runs in progress as a fraction of the limit.", &saturation);
        text.add_scalar("heddle_runs_accepted_total", "Runs admitted.", &self.accepted_run_count.load(Relaxed));
        text.add_scalar("heddle_runs_rejected_total", "Runs refused at the limit.", &self.rejected_run_count.load(Relaxed));
        text.add_scalar("heddle_reload_failures_total", "Sources that failed to reload.", &self.reload_failure_count.load(Relaxed));
        text.start_family("heddle_http_responses_total", "HTTP responses by status code.");
        for (status, count) in lock(&self.response_counts).iter() {
            text.add_sample(&format!("{{code=\"{status}\"}}"), count);
        }
        text.add_agent_metrics(&lock(&self.agents));
        text.add_process_metrics();
        text.output
    }
}

impl AgentMetrics {
    fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Returns the label set with this agent's name, and `label` if that is not empty.
    fn format_labels(&self, label: &str, value: &str) -> String {
        let name = self.name.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        match label {
            "" => format!("{{bundle=\"{name}\"}}"),
            _ => format!("{{bundle=\"{name}\",{label}=\"{value}\"}}"),
        }
    }
}

#[derive(Default)]
struct Exposition {
    output: String,
    family_name: &'static str,
}

impl Exposition {
    /// Writes the metadata of the metric `name`, whose suffix determines its type.
    fn start_family(&mut self, name: &'static str, help: &str) {
        let metric_type = match name {
            _ if name.ends_with("_total") => "counter",
            _ if name.ends_with("_duration_seconds") => "histogram",
            _ => "gauge",
        };
        self.output.extend(["# HELP ", name, " ", help, "\n# TYPE ", name, " ", metric_type, "\n"]);
        self.family_name = name;
    }

    /// Writes a sample of the current family. `suffix` follows the family's name.
    fn add_sample(&mut self, suffix: &str, value: &dyn std::fmt::Display) {
        let _ = writeln!(self.output, "{}{suffix} {value}", self.family_name);
    }

    fn add_scalar(&mut self, name: &'static str, help: &str, value: &dyn std::fmt::Display) {
        self.start_family(name, help);
        self.add_sample("", value);
    }

    fn add_agent_metrics(&mut self, agents: &[AgentMetrics]) {
        self.start_family("heddle_runs_total", "Runs that have ended, by outcome.");
        for agent in agents {
            for (status, count) in RUN_STATUSES.iter().zip(&agent.run_counts) {
                self.add_sample(&agent.format_labels("status", status), count);
            }
        }
        self.start_family("heddle_run_errors_total", "Failed runs, by error type.");
        for agent in agents {
            for (error_type, count) in &agent.error_counts {
                self.add_sample(&agent.format_labels("type", error_type), count);
            }
        }
        self.start_family("heddle_tool_errors_total", "Failed tool calls.");
        for agent in agents {
            self.add_sample(&agent.format_labels("", ""), &agent.failed_tool_call_count);
        }
        self.start_family("heddle_tokens_total", "Tokens that model servers reported.");
        for agent in agents {
            self.add_sample(&agent.format_labels("type", "input"), &agent.usage.input_tokens);
            self.add_sample(&agent.format_labels("type", "output"), &agent.usage.output_tokens);
        }
        self.start_family("heddle_run_duration_seconds", "The duration of runs.");
        for agent in agents {
            let format_bucket =
                |bound: &str| format!("_bucket{}", agent.format_labels("le", bound));
            for (bound_ms, count) in DURATION_BUCKETS_MS.iter().zip(&agent.bucket_counts) {
                self.add_sample(&format_bucket(&format_millionths(bound_ms * 1000)), count);
            }
            let (run_count, labels) =
                (agent.run_counts.iter().sum::<u64>(), agent.format_labels("", ""));
            self.add_sample(&format_bucket("+Inf"), &run_count);
            self.add_sample(&format!("_sum{labels}"), &format_millionths(agent.total_duration_us));
            self.add_sample(&format!("_count{labels}"), &run_count);
        }
    }

    /// Adds the metrics that `/proc` provides, if it is mounted.
    fn add_process_metrics(&mut self) {
        let read_file = |path| std::fs::read_to_string(path).unwrap_or_default();
        let get_field = |line: &str, index| line.split_whitespace().nth(index)?.parse::<u64>().ok();
        let status = read_file("/proc/self/status");
        if let Some(kib) = status.split_once("VmRSS:").and_then(|(_, rest)| get_field(rest, 0)) {
            self.add_scalar("process_resident_memory_bytes", "Resident memory.", &(kib * 1024));
        }
        let stat = read_file("/proc/self/stat");
        let fields = stat.rsplit_once(')').unwrap_or_default().1;
        if let (Some(user_ticks), Some(system_ticks)) =
            (get_field(fields, 11), get_field(fields, 12))
        {
            let seconds = format_millionths((user_ticks + system_ticks) * MICROSECONDS_PER_TICK);
            self.add_scalar("process_cpu_seconds_total", "User and system CPU time.", &seconds);
        }
        if let Ok(descriptors) = std::fs::read_dir("/proc/self/fd") {
            self.add_scalar("process_open_fds", "Open file descriptors.", &descriptors.count());
        }
    }
}

fn increment_count<K: PartialEq>(counts: &mut Vec<(K, u64)>, key: K) {
    match counts.iter_mut().find(|(existing_key, _)| *existing_key == key) {
        Some((_, count)) => *count += 1,
        None => counts.push((key, 1)),
    }
}

/// Formats `value` / 1,000,000 as a decimal without trailing zeros.
fn format_millionths(value: u64) -> String {
    let decimal = format!("{}.{:06}", value / 1_000_000, value % 1_000_000);
    decimal.trim_end_matches('0').trim_end_matches('.').into()
}
