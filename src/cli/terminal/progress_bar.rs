//! A progress bar for packing and downloads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::stream::{LineState, STDERR_SUPPORTS_ANSI, StderrLock};
use crate::base::text;
use crate::sys::terminal;

/// No bar is drawn for an operation that ends sooner.
const INITIAL_DELAY_MS: u64 = 300;
const REDRAW_INTERVAL_MS: u64 = 100;
const BAR_WIDTH: usize = 20;

/// Counts bytes. It is drawn only if stderr is a terminal, and erased on drop.
#[derive(Debug)]
pub struct ProgressBar {
    label: String,
    total: Option<u64>,
    completed_bytes: AtomicU64,
    start_time: Instant,
    /// The time of the next redraw, in milliseconds from `start_time`.
    next_draw_ms: AtomicU64,
}

impl ProgressBar {
    pub fn new(label: &str, total: Option<u64>) -> Self {
        let (label, total) =
            (text::escape_controls(label).into(), total.filter(|total| *total > 0));
        Self {
            label,
            total,
            completed_bytes: 0.into(),
            start_time: Instant::now(),
            next_draw_ms: INITIAL_DELAY_MS.into(),
        }
    }

    pub fn add_bytes(&self, bytes: u64) {
        let completed_bytes = self.completed_bytes.fetch_add(bytes, Relaxed) + bytes;
        if !*STDERR_SUPPORTS_ANSI {
            return;
        }
        let elapsed_ms = self.start_time.elapsed().as_millis() as u64;
        if elapsed_ms >= self.next_draw_ms.load(Relaxed) {
            self.next_draw_ms.store(elapsed_ms + REDRAW_INTERVAL_MS, Relaxed);
            StderrLock::lock().write_on_new_line(
                &self.format_line(completed_bytes, terminal::get_width().unwrap_or(80)),
                LineState::ProgressBar,
            );
        }
    }

    /// Returns a line narrower than `width`, because a wrapped line could not be erased.
    fn format_line(&self, completed_bytes: u64, width: usize) -> String {
        let format_megabytes =
            |bytes: u64| format!("{}.{}", bytes / 1_000_000, bytes / 100_000 % 10);
        let status = match self.total {
            None => format!(" {} MB", format_megabytes(completed_bytes)),
            Some(total) => {
                let bar = "=".repeat(
                    (completed_bytes.min(total) as f64 / total as f64 * BAR_WIDTH as f64) as usize,
                );
                format!(
                    " [{bar:BAR_WIDTH$}] {} of {} MB",
                    format_megabytes(completed_bytes),
                    format_megabytes(total)
                )
            }
        };
        let max_length = width.saturating_sub(1);
        let label = text::truncate(&self.label, max_length.saturating_sub(status.len()));
        [label, text::truncate(&status, max_length)].concat()
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if self.next_draw_ms.load(Relaxed) > INITIAL_DELAY_MS {
            super::end_line();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_fits_the_terminal() {
        let progress_bar = ProgressBar::new("Packing a.heddle", Some(10_000_000));
        assert_eq!(
            progress_bar.format_line(2_500_000, 80),
            "Packing a.heddle [=====               ] 2.5 of 10.0 MB"
        );
        assert!(
            (0..80).all(|width| progress_bar.format_line(99_000_000, width).len() < width.max(1))
        );
        assert_eq!(
            ProgressBar::new("Fetching", None).format_line(1_230_000, 80),
            "Fetching 1.2 MB"
        );
    }
}
